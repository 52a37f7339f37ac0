"""What the files say about added tokens, and which token is BOS, EOS, pad and so on."""

import re
from dataclasses import dataclass
from typing import Any

from pipeline.tokenizer.files import ADDED, CONFIG, GENERATION, MODEL, ROLES, SPECIAL_MAP, TOKENIZER, Files, Json
from pipeline.tokenizer.template import steps, template

FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# The usual names of each role's token, without brackets, the most telling first.
_NAMES = {
    "bos": ("bos", "s", "startoftext", "beginoftext", "beginofsentence", "bostoken"),
    "eos": ("eos", "/s", "endoftext", "endofsentence", "eostoken"),
    "unk": ("unk",),
    "pad": ("pad", "padding"),
    "sep": ("sep",),
    "cls": ("cls",),
    "mask": ("mask",),
}
# In just this spelling these frame a text. Elsewhere `eot` is the end of a turn.
_EXACT_NAMES = {"bos": "<SOS>", "eos": "<EOT>"}
_END_OF_TURN = re.compile(r"im_end|eot|end_?of_?turn|\|(end|return|call|eom_id)\||<turn\|>", re.IGNORECASE)
# The kind of "file" of a role that the user chose.
CHOSEN = "your settings"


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


@dataclass(frozen=True)
class Role:
    """A role's token, and the file and key that gave it the role."""

    token: str
    kind: str
    key: str


def lookalikes(role: str, tokens: list[str]) -> list[str]:
    """The tokens whose name suggests the role, the likeliest first."""
    bare = {token: re.sub(r"[<>\[\]|｜▁_ ]", "", token).lower() for token in tokens if token[0] in "<["}
    found = [token for name in _NAMES[role] for token in bare if bare[token] == name]
    return found + [token for token in tokens if token == _EXACT_NAMES.get(role)]


def ends_a_turn(token: str) -> bool:
    return token != _EXACT_NAMES["eos"] and _END_OF_TURN.search(token) is not None


def model_unk(tokenizer: Json) -> str | None:
    """The token that the model gives for text that it cannot spell."""
    model = tokenizer.get("model", {})
    vocab = model.get("vocab")
    index = model.get("unk_id")
    if isinstance(vocab, list):
        return vocab[index][0] if index is not None and index < len(vocab) else None
    return model.get("unk_token") or None


def resolve_roles(files: Files, found: list[Declaration], added: dict[str, Json]) -> dict[str, Role]:
    """Roles as the configs name them.

    Old repositories name none, because a Python class supplied them. Then they come from the
    model config's ids, the template and, last, the tokens' usual names.
    """
    roles: dict[str, Role] = {}
    for item in found:
        if item.role and item.content:
            roles.setdefault(item.role, Role(item.content, item.kind, item.key))
    named = bool(roles)
    tokenizer = files.data(TOKENIZER)
    unk = model_unk(tokenizer)
    vocab = tokenizer.get("model", {}).get("vocab", {})
    if unk and (isinstance(vocab, list) or unk in vocab or unk in added):
        roles.setdefault("unk", Role(unk, TOKENIZER, "model"))
    special = {token["id"]: content for content, token in added.items() if token["special"]}
    special.pop(None, None)
    for role in ("bos", "eos", "pad") if not named else ("eos",):
        for kind in (MODEL, GENERATION):
            ids = config_ids(files, kind, role)
            if ids and ids[0] in special:
                roles.setdefault(role, Role(special[ids[0]], kind, f"{role}_token_id"))
    if not named:
        for role, token in _template_roles(tokenizer).items():
            roles.setdefault(role, Role(token, TOKENIZER, "post_processor"))
        for role in ROLES:
            for token in lookalikes(role, list(special.values())):
                roles.setdefault(role, Role(token, TOKENIZER, "added_tokens"))
    return {role: roles[role] for role in ROLES if role in roles}


def config_ids(files: Files, kind: str, role: str) -> list[int]:
    """The ids that a model or generation config gives for a role. Old configs use -1 for none."""
    value = files.data(kind).get(f"{role}_token_id")
    return [id for id in (value if isinstance(value, list) else [value]) if id is not None and id >= 0]


def _template_roles(tokenizer: Json) -> dict[str, str]:
    roles = {}
    pieces = template(tokenizer)
    for token, marker, framing in ((pieces[0].token, "cls", "bos"), (pieces[-1].token, "sep", "eos")):
        if token:
            roles[marker if lookalikes(marker, [token]) else framing] = token
    for step in steps(tokenizer.get("post_processor")):
        roles |= {role: step[role][0] for role in ("cls", "sep") if step.get(role, [""])[0]}
    return roles
