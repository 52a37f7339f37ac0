"""An encoder turns a batch of documents into columns of tokens. To add one, write its class and choose it here."""

from pipeline.config import CorpusConfig
from pipeline.encoders.encoder import Encoder
from pipeline.encoders.text import PairEncoder, TextEncoder


def choose_encoder(corpus: CorpusConfig) -> type[Encoder]:
    if corpus.is_chat:
        from pipeline.encoders.chat import ChatEncoder

        return ChatEncoder
    return TextEncoder if corpus.pair_field is None else PairEncoder
