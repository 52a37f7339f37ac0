"""The types that the fields of tokenizer files must have, checked before anything relies on them."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from pipeline.tokenizer.files import ADDED, CONFIG, GENERATION, MODEL, ROLES, SPECIAL_MAP, TOKENIZER, File, Files, Json

# Histograms and lookup tables are as long as the largest id.
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**24)]


class _Token(msgspec.Struct, kw_only=True):
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _Added(_Token, kw_only=True):
    id: _Id


class _Model(msgspec.Struct):
    vocab: dict[str, _Id] | list[tuple[str, float]] = {}
    merges: Any = None  # they stay JSON, and the library checks them
    type: str | None = None
    unk_token: str | None = None
    unk_id: _Id | None = None
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _TemplateItem(msgspec.Struct):
    id: str
    type_id: Annotated[int, msgspec.Meta(ge=0, lt=256)] = 0


class _TemplateToken(msgspec.Struct):
    ids: list[_Id]
    tokens: list[str]


class _Processor(msgspec.Struct):
    type: str
    single: list[dict[str, _TemplateItem]] = []
    pair: list[dict[str, _TemplateItem]] = []
    special_tokens: dict[str, _TemplateToken] = {}
    cls: tuple[str, _Id] = ("", 0)
    sep: tuple[str, _Id] = ("", 0)
    processors: list["_Processor"] = []


class _Step(msgspec.Struct):
    type: str
    normalizers: list["_Step"] = []
    pretokenizers: list["_Step"] = []
    decoders: list["_Step"] = []


_TOKEN_FIELDS: Json = {
    **{f"{role}_token": str | _Token | None for role in ROLES},
    "additional_special_tokens": list[str | _Token] | None,
    "extra_special_tokens": list[str | _Token] | dict[str, str | _Token] | None,
}
_ID_FIELDS: Json = {f"{role}_token_id": int | list[int] | None for role in ("bos", "eos", "pad")}
_SIZE = Annotated[int, msgspec.Meta(gt=0)] | None
_FIELDS: dict[str, Json] = {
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
        "vocab_size": _SIZE,
    },
    SPECIAL_MAP: _TOKEN_FIELDS,
    MODEL: {**_ID_FIELDS, "vocab_size": _SIZE},
    GENERATION: _ID_FIELDS,
}


def drop_mistyped(files: Files) -> tuple[Files, list[tuple[str, str, str]]]:
    """Remove fields of the wrong type. Also returns the file, key and complaint for each."""
    faults: list[tuple[str, str, str]] = []
    sound: dict[str, File] = {}
    for kind, file in files.by_kind.items():
        data = dict(file.data)
        if kind == TOKENIZER and data.get("version") == "2.0":
            problem = "is in format 2.0, which `transformers` cannot read: use the original format 1.0 file"
            sound[kind] = File(file.name, {}, problem)
            continue
        if kind == TOKENIZER and not file.problem:
            data.setdefault("model", None)
        for key, value in list(data.items()):
            try:
                msgspec.convert(value, _Id if kind == ADDED else _FIELDS[kind].get(key, Any), str_keys=True)
            except msgspec.ValidationError as error:
                faults.append((file.name, key, f"{error} (found {str(value)[:60]})"))
                del data[key]
        whole = kind != TOKENIZER or data.keys() == file.data.keys()
        sound[kind] = replace(file, data=data if whole else {})
    return replace(files, by_kind=sound), faults
