"""Collect what a tokenizer's files say about its added tokens.

Up to four files can mention the same token, each with or without an id and flags, and they often disagree. So this
takes two steps:

1. `find_declarations` lists every mention. The rules compare those with each other.
2. `merge_declarations` makes one entry for each token, in which the first file to state something wins.
"""

from dataclasses import dataclass
from typing import Any

from pipeline.tokenizer.files import ADDED, CONFIG, ROLES, SPECIAL_MAP, TOKENIZER, Files, Json

# The options of an added token. `single_word` matches it only between word boundaries. `lstrip` and `rstrip` take the
# whitespace on that side along. `normalized` looks for it after the normalizer has run, instead of before.
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Declaration:
    """One mention of a token in a file."""

    content: str  # the token's string
    kind: str  # the kind of file
    key: str  # the field of that file
    id: int | None  # None where a config only names the token, as in "eos_token": "</s>"
    flags: dict[str, bool]  # only those that the file states
    role: str | None = None


def find_declarations(files: Files) -> list[Declaration]:
    """Return every mention of a token, with those of the most trusted file, tokenizer.json, first."""
    found = []
    for token in files.data(TOKENIZER).get("added_tokens") or []:
        found.append(_declaration(token, TOKENIZER, "added_tokens", id=token["id"]))
    for id, token in (files.data(CONFIG).get("added_tokens_decoder") or {}).items():
        found.append(_declaration(token, CONFIG, "added_tokens_decoder", id=int(id)))
    for content, id in files.data(ADDED).items():
        found.append(_declaration(content, ADDED, key=content, id=id))

    for kind in (CONFIG, SPECIAL_MAP):
        config = files.data(kind)
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = config.get(key) or []
            tokens = listed.values() if isinstance(listed, dict) else listed
            found += [_declaration(token, kind, key) for token in tokens]
        for role in ROLES:
            key = f"{role}_token"
            if config.get(key) is not None:
                found.append(_declaration(config[key], kind, key, role=role))
    return found


def merge_declarations(declarations: list[Declaration]) -> dict[str, Json]:
    """Return an entry of tokenizer.json's `added_tokens` for each token, by its string.

    The id is None where no file gives one. A token that a config names is special whatever its flags say, as it is in
    `transformers`. If an EOS were not special, its string in a document would always become the token.
    """
    stated: dict[str, Json] = {}
    for declaration in declarations:
        if declaration.content:
            fields = stated.setdefault(declaration.content, {"id": declaration.id})
            for flag, value in declaration.flags.items():
                fields.setdefault(flag, value)

    named_by_a_config = {declaration.content for declaration in declarations if declaration.id is None}
    tokens = {}
    for content, fields in stated.items():
        is_special = content in named_by_a_config or fields.get("special", False)
        defaults = {"id": None, "content": content, **dict.fromkeys(FLAGS, False), "normalized": not is_special}
        tokens[content] = defaults | fields | {"special": is_special}
    return tokens


def _declaration(token: Any, kind: str, key: str, id: int | None = None, role: str | None = None) -> Declaration:
    """Make the declaration of a token that a file writes either as a string, or as an object with flags."""
    fields = token if isinstance(token, dict) else {"content": token}
    flags = {flag: fields[flag] for flag in FLAGS if flag in fields}
    return Declaration(fields["content"], kind, key, id, flags, role)
