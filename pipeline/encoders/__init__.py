"""An encoder turns a batch of documents into columns of tokens. To add one, write its class and list it here."""

from pipeline.config import CorpusConfig
from pipeline.encoders.chat import ChatEncoder
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.preference import PreferenceEncoder
from pipeline.encoders.text import PairEncoder, TextEncoder

ENCODERS: dict[str, type[Encoder]] = {
    encoder.name: encoder for encoder in (TextEncoder, PairEncoder, ChatEncoder, PreferenceEncoder)
}


def choose_encoder(corpus: CorpusConfig) -> type[Encoder]:
    if corpus.is_chat:
        return ChatEncoder if corpus.chosen_field is None else PreferenceEncoder
    return TextEncoder if corpus.pair_field is None else PairEncoder
