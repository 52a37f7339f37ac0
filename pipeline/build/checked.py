"""Remember in the output that its tokenizer has passed validation.

Validating means compiling the tokenizer and encoding probe texts with it. For a vocabulary of over 100,000 entries that
takes 2 to 5 seconds, which is most of a refresh that has nothing to do. With this cache, such a refresh compiles
nothing. If the file is lost, damaged or outdated, the tokenizer is simply validated again.
"""

from dataclasses import asdict

import msgspec

from pipeline.config import Config
from pipeline.output.recipe import digest
from pipeline.storage.sealed import checksum_of, decode_or_none, seal
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.tokenizer import library
from pipeline.tokenizer.spec import SlowProperties, Spec
from pipeline.validation import Validation
from pipeline.version import FORMAT_VERSION, code_digest

_PATH = f"{PRIVATE}/tokenizer-checked.json"


class CheckedTokenizer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The result of one validation, with the facts about the tokenizer that are slow to compute."""

    key: str
    validation: Validation
    slow_properties: SlowProperties
    format_version: int = FORMAT_VERSION

    @staticmethod
    def key_of(spec: Spec, config: Config) -> str:
        """Hash all that the result depends on: the tokenizer's files, the settings, our code and the library."""
        files = checksum_of([msgspec.json.encode(spec.files)])
        settings = [config.validate, config.encode, config.chat, config.output.dtype, config.train.vocab_size]
        # These decide whether records are texts, pairs or conversations, and so which rules apply.
        record_fields = {name: value for name, value in asdict(config.corpus).items() if name.endswith("_field")}
        return digest([files, repr(settings), record_fields, code_digest(), library.VERSION])

    @classmethod
    def read(cls, storage: Storage, key: str) -> "CheckedTokenizer | None":
        """Return the stored result, if it has this key."""
        stored = decode_or_none(storage.read(_PATH), cls)
        return stored if stored and stored.key == key else None

    def save(self, storage: Storage) -> None:
        if self.read(storage, self.key) is None:
            write(storage, _PATH, seal(self, indented=False))
