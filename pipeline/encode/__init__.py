"""Encoders turn documents into rows of token ids, and say how those rows are read again.

There is an encoder for each kind of training data:

    name         module            one row holds                                  its reader
    text         text.py           a text                                         RowReader
    pair         text.py           two texts, for a model such as BERT            PairReader
    chat         conversation.py   a conversation, with a loss mask               ChatReader
    preference   preference.py     a prompt, a chosen and a rejected answer       PreferenceReader

`tokenmill run` picks an encoder from the corpus's keys with `choose_encoder`, and publishes the rows as a
*snapshot*: a numbered version of the output folder. The snapshot's manifest records the encoder's name. Every later
command gets the matching reader from `reader_of`, and so needs no case for each kind of row.

To add an encoder, write a class that follows `encoder.Encoder`, list it in `ENCODERS`, and let `choose_encoder`
return it.
"""

from pipeline.config import CorpusConfig
from pipeline.encode.conversation import ChatEncoder
from pipeline.encode.encoder import Encoder
from pipeline.encode.preference import PreferenceEncoder
from pipeline.encode.reader import RowReader
from pipeline.encode.text import PairEncoder, TextEncoder
from pipeline.output.snapshot import Snapshot

ENCODERS: dict[str, type[Encoder]] = {
    encoder.name: encoder for encoder in (TextEncoder, PairEncoder, ChatEncoder, PreferenceEncoder)
}


def choose_encoder(corpus: CorpusConfig) -> type[Encoder]:
    """Return the encoder for the record fields that the `corpus.*` keys name."""
    if corpus.is_chat:
        return ChatEncoder if corpus.chosen_field is None else PreferenceEncoder
    return TextEncoder if corpus.pair_field is None else PairEncoder


def reader_of(snapshot: Snapshot) -> RowReader:
    """Return the reader of a snapshot's rows, from the encoder that wrote them."""
    return ENCODERS[snapshot.manifest.encoder.name].reader(snapshot)
