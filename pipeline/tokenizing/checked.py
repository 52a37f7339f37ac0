"""Remember in the output that its tokenizer has passed validation, so that a refresh need not compile it to plan."""

from dataclasses import asdict

import msgspec

from pipeline.config import Config
from pipeline.output.recipe import digest
from pipeline.rules import Validation
from pipeline.storage.sealed import checksum_of, decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.tokenizer import library
from pipeline.tokenizer.spec import SlowProperties, Spec
from pipeline.version import FORMAT_VERSION, code_digest

_PATH = f"{PRIVATE}/tokenizer-checked.json"


class Checked(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`key` hashes all that the result depends on: the files, the keys, our code and the library."""

    key: str
    validation: Validation
    costly: SlowProperties
    format_version: int = FORMAT_VERSION

    @staticmethod
    def key_of(spec: Spec, config: Config) -> str:
        corpus = asdict(config.corpus)
        keys = [config.validate, config.encode, config.chat, config.output.dtype, config.train.vocab_size]
        shape = {name: value for name, value in corpus.items() if name.endswith("_field")}
        files = checksum_of([msgspec.json.encode(spec.files)])
        return digest([files, repr(keys), shape, code_digest(), library.VERSION])

    @classmethod
    def read(cls, storage: Storage, key: str) -> "Checked | None":
        found = decode_or_none(storage.read(_PATH), cls)
        return found if found and found.key == key else None

    def save(self, storage: Storage) -> None:
        if self.read(storage, self.key) is None:
            write(storage, _PATH, seal(self, indented=False))
