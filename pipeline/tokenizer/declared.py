"""What the files say about added tokens and roles, before any of it is reconciled."""

from dataclasses import dataclass
from typing import Any

from pipeline.tokenizer.files import ADDED, CONFIG, ROLES, SPECIAL_MAP, TOKENIZER, Files, Json

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Declaration:
    """One mention of a token. `flags` holds only those that the file states."""

    content: str
    kind: str
    key: str
    id: int | None
    flags: dict[str, bool]
    role: str | None = None
    named_special: bool = False


def declarations(files: Files) -> list[Declaration]:
    """Every mention, with the files in order of authority."""
    found = [
        _declare(token, TOKENIZER, "added_tokens", id=token["id"])
        for token in files.data(TOKENIZER).get("added_tokens") or []
    ]
    found += [
        _declare(token, CONFIG, "added_tokens_decoder", id=int(id))
        for id, token in (files.data(CONFIG).get("added_tokens_decoder") or {}).items()
    ]
    found += [_declare(content, ADDED, content, id=id) for content, id in files.data(ADDED).items()]
    for kind in (CONFIG, SPECIAL_MAP):
        data = files.data(kind)
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = data.get(key) or []
            tokens = listed.values() if isinstance(listed, dict) else listed
            found += [_declare(token, kind, key) for token in tokens]
        for role in ROLES:
            if data.get(f"{role}_token") is not None:
                found.append(_declare(data[f"{role}_token"], kind, f"{role}_token", role=role))
    return found


def _declare(token: Any, kind: str, key: str, id: int | None = None, role: str | None = None) -> Declaration:
    fields = token if isinstance(token, dict) else {"content": token}
    flags = {flag: fields[flag] for flag in FLAGS if flag in fields}
    return Declaration(fields["content"], kind, key, id, flags, role, named_special=id is None)


def added_tokens(found: list[Declaration]) -> dict[str, Json]:
    """One tokenizer.json entry for each token, by content. The id is None where no file gives one.

    The first file to state a flag wins. A token that a config names as special is special, as it
    is in `transformers`: otherwise its string in a document would always become the token.
    """
    stated: dict[str, Json] = {}
    named = {item.content for item in found if item.named_special}
    for item in found:
        if item.content:
            entry = stated.setdefault(item.content, {"id": item.id})
            for flag, value in item.flags.items():
                entry.setdefault(flag, value)
    tokens = {}
    for content, entry in stated.items():
        special = content in named or entry.get("special", False)
        defaults = dict.fromkeys(FLAGS, False) | {"normalized": not special}
        tokens[content] = {"id": None, "content": content} | defaults | entry | {"special": special}
    return tokens
