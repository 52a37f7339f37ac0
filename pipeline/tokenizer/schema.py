"""Check the types of the fields in a tokenizer's files, before any other code relies on them.

The files are edited by hand, so an id may be a string and a list may be null. `drop_mistyped` compares each field that
we read with the type listed here, and removes it if it does not fit. The rest of the package can then use the plain
JSON without guarding every access, and validation reports what was removed.

The structs only describe shapes, and no instance of them is kept. Fields that they do not list are not checked.
"""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec

from pipeline.tokenizer.files import ADDED, CONFIG, GENERATION, MODEL, ROLES, SPECIAL_MAP, TOKENIZER, File, Files, Json


class MistypedField(NamedTuple):
    """A top-level field that was removed from a file, because it or something inside it has the wrong type."""

    file_name: str
    key: str
    complaint: str  # what was expected, and what was found


def drop_mistyped(files: Files) -> tuple[Files, list[MistypedField]]:
    """Return the files without their mistyped fields, and a list of those fields."""
    mistyped: list[MistypedField] = []
    checked: dict[str, File] = {}
    for kind, file in files.by_kind.items():
        if kind == TOKENIZER and file.data.get("version") == "2.0":
            problem = "is in format 2.0, which `transformers` cannot read: use the original format 1.0 file"
            checked[kind] = File(file.name, {}, problem)
            continue
        faults = _mistyped_fields(kind, file)
        mistyped += faults
        # A missing `model` is a fault too, but leaves nothing to remove.
        bad_keys = {fault.key for fault in faults} & file.data.keys()
        if kind == TOKENIZER and bad_keys:
            # Without one of its fields, a tokenizer.json would be another tokenizer. So none of it is used.
            checked[kind] = replace(file, data={})
        else:
            checked[kind] = replace(file, data={key: value for key, value in file.data.items() if key not in bad_keys})
    return replace(files, by_kind=checked), mistyped


def _mistyped_fields(kind: str, file: File) -> list[MistypedField]:
    fields = dict(file.data)
    if kind == TOKENIZER and not file.problem:
        fields.setdefault("model", None)  # the model is required, so a missing one fails as null would
    faults = []
    for key, value in fields.items():
        # The keys of added_tokens.json are tokens, and every value is an id.
        expected = _Id if kind == ADDED else _FIELD_TYPES[kind].get(key, Any)
        try:
            msgspec.convert(value, expected, str_keys=True)
        except msgspec.ValidationError as error:
            faults.append(MistypedField(file.name, key, f"{error} (found {str(value)[:60]})"))
    return faults


# A token's id. It has a limit because histograms and lookup tables are as long as the largest id.
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**24)]


class _Token(msgspec.Struct, kw_only=True):
    """A token with its flags, as a config writes it."""

    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Added(_Token, kw_only=True):
    """An entry of `added_tokens` in tokenizer.json."""

    id: _Id


class _Model(msgspec.Struct):
    """The `model` of tokenizer.json. A Unigram model lists its vocabulary as pairs of a token and a score."""

    vocab: dict[str, _Id] | list[tuple[str, float]] = {}
    merges: Any = None  # left as raw JSON, for the library to check
    type: str | None = None
    unk_token: str | None = None
    unk_id: _Id | None = None
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _TemplateItem(msgspec.Struct):
    """One position in a template. Its `id` is "A" or "B" for a text, and otherwise a key of `special_tokens`."""

    id: str
    type_id: Annotated[int, msgspec.Meta(ge=0, lt=256)] = 0


class _TemplateToken(msgspec.Struct):
    """The tokens that a template inserts for one of its items."""

    ids: list[_Id]
    tokens: list[str]


class _Processor(msgspec.Struct):
    """A post-processor of any type, with the fields that `template.py` reads."""

    type: str
    single: list[dict[str, _TemplateItem]] = []
    pair: list[dict[str, _TemplateItem]] = []
    special_tokens: dict[str, _TemplateToken] = {}
    cls: tuple[str, _Id] = ("", 0)
    sep: tuple[str, _Id] = ("", 0)
    processors: list["_Processor"] = []


class _Step(msgspec.Struct):
    """A normalizer, pre-tokenizer or decoder. One of the type "Sequence" holds further steps."""

    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    decoders: list["_Step"] = []


# The fields that name tokens, which two kinds of file have.
_TOKEN_FIELDS: Json = {
    **{f"{role}_token": str | _Token | None for role in ROLES},
    "additional_special_tokens": list[str | _Token] | None,
    "extra_special_tokens": list[str | _Token] | dict[str, str | _Token] | None,
}
# The fields in which a language model's configs give the ids of roles.
_ID_FIELDS: Json = {f"{role}_token_id": int | list[int] | None for role in ("bos", "eos", "pad")}
_VOCAB_SIZE = Annotated[int, msgspec.Meta(gt=0)] | None
# The type of each field that is checked, by the kind of file and then by key.
_FIELD_TYPES: dict[str, Json] = {
    TOKENIZER: {
        "model": _Model,
        "added_tokens": list[_Added] | None,
        "post_processor": _Processor | None,
        "normalizer": _Step | None,
        "pre_tokenizer": _Step | None,
        "decoder": _Step | None,
    },
    CONFIG: {
        **_TOKEN_FIELDS,
        "added_tokens_decoder": dict[_Id, _Token] | None,
        "add_bos_token": bool | None,
        "add_eos_token": bool | None,
        "clean_up_tokenization_spaces": bool | None,
        "model_max_length": int | float | None,
        "tokenizer_class": str | None,
        "vocab_size": _VOCAB_SIZE,
    },
    SPECIAL_MAP: _TOKEN_FIELDS,
    MODEL: {**_ID_FIELDS, "vocab_size": _VOCAB_SIZE},
    GENERATION: _ID_FIELDS,
}
