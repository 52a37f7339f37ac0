"""Decide which token has which role: BOS, EOS, unk, pad and so on.

A recent tokenizer names its roles in tokenizer_config.json. Old ones, such as GPT-2's and BERT's, name none, because a
Python class in `transformers` supplied them. We run no such class, so each role goes to the first token that one of
these sources offers:

1. A key of the tokenizer's configs, such as `eos_token`.
2. For unk, the model in tokenizer.json.
3. An id in the language model's configs, such as `eos_token_id`.
4. The tokens at the two ends of the template.
5. A special token with the usual name, such as `<pad>`.

If the configs name any role, we take it that they left the others out on purpose. Only unk is then taken from
source 2, and EOS, which every document needs, from source 3.
"""

import re
from dataclasses import dataclass

from pipeline.tokenizer.declarations import Declaration
from pipeline.tokenizer.files import GENERATION, MODEL, ROLES, TOKENIZER, Files, Json
from pipeline.tokenizer.template import steps, template

# Takes the place of the kind of file in a role that the user chose. Findings show it as their location.
CHOSEN = "your settings"

# The usual names of each role's token, in lower case and without `_NAME_PUNCTUATION`. The surest come first.
_USUAL_NAMES = {
    "bos": ("bos", "s", "startoftext", "beginoftext", "beginofsentence", "bostoken"),
    "eos": ("eos", "/s", "endoftext", "endofsentence", "eostoken"),
    "unk": ("unk",),
    "pad": ("pad", "padding"),
    "sep": ("sep",),
    "cls": ("cls",),
    "mask": ("mask",),
}
_NAME_PUNCTUATION = re.compile(r"[<>\[\]|｜▁_ ]")
# Names that suggest a role only when written just so. In any other form, "eot" means the end of a chat turn.
_EXACT_NAMES = {"bos": "<SOS>", "eos": "<EOT>"}
# The names with which chat models end a turn, such as <|im_end|> and <|eot_id|>.
_END_OF_TURN = re.compile(r"im_end|eot|end_?of_?turn|\|(end|return|call|eom_id)\||<turn\|>", re.IGNORECASE)


@dataclass(frozen=True)
class Role:
    """The token that has a role, with the kind of file and the key that gave it the role."""

    token: str
    kind: str
    key: str


def resolve_roles(files: Files, declarations: list[Declaration], declared: dict[str, Json]) -> dict[str, Role]:
    """Return each role that has a token, in the order of ROLES. `declared` is the declarations, merged by token."""
    tokenizer = files.data(TOKENIZER)
    special_by_id = {}
    for content, token in declared.items():
        if token["special"] and token["id"] is not None:
            special_by_id[token["id"]] = content

    # The numbers are those of the sources at the top of this file. `setdefault` lets the first offer win.
    roles: dict[str, Role] = {}
    for declaration in declarations:  # 1
        if declaration.role and declaration.content:
            roles.setdefault(declaration.role, Role(declaration.content, declaration.kind, declaration.key))
    configs_name_roles = bool(roles)

    if unk := _existing_unk(tokenizer, declared):  # 2
        roles.setdefault("unk", Role(unk, TOKENIZER, "model"))

    roles_to_find_by_id = ("eos",) if configs_name_roles else ("bos", "eos", "pad")
    for role in roles_to_find_by_id:  # 3
        for kind in (MODEL, GENERATION):
            ids = config_ids(files, kind, role)
            if ids and ids[0] in special_by_id:
                roles.setdefault(role, Role(special_by_id[ids[0]], kind, f"{role}_token_id"))

    if not configs_name_roles:
        for role, content in _roles_in_template(tokenizer).items():  # 4
            roles.setdefault(role, Role(content, TOKENIZER, "post_processor"))
        for role in ROLES:  # 5
            for content in lookalikes(role, list(special_by_id.values())):
                roles.setdefault(role, Role(content, TOKENIZER, "added_tokens"))
    return {role: roles[role] for role in ROLES if role in roles}


def _existing_unk(tokenizer: Json, declared: dict[str, Json]) -> str | None:
    """Return the model's unk token, unless the tokenizer has no such token."""
    unk = model_unk(tokenizer)
    vocab = tokenizer.get("model", {}).get("vocab", {})
    # A Unigram model, whose vocabulary is a list, names its unk by id, so that one exists.
    exists = isinstance(vocab, list) or unk in vocab or unk in declared
    return unk if exists else None


def model_unk(tokenizer: Json) -> str | None:
    """Return the token that the model of a tokenizer.json gives for text that its vocabulary does not cover."""
    model = tokenizer.get("model", {})
    vocab = model.get("vocab")
    if not isinstance(vocab, list):
        return model.get("unk_token") or None
    unk_id = model.get("unk_id")
    if unk_id is None or unk_id >= len(vocab):
        return None
    token, _score = vocab[unk_id]
    return str(token)


def config_ids(files: Files, kind: str, role: str) -> list[int]:
    """Return the ids that config.json or generation_config.json gives for a role. Old configs write -1 for none."""
    value = files.data(kind).get(f"{role}_token_id")
    ids = value if isinstance(value, list) else [value]
    return [id for id in ids if id is not None and id >= 0]


def lookalikes(role: str, tokens: list[str]) -> list[str]:
    """Return the tokens whose name suggests the role, as `<|end_of_text|>` suggests EOS. The likeliest comes first."""
    bare_names = {token: _NAME_PUNCTUATION.sub("", token).lower() for token in tokens if token[0] in "<["}
    found = []
    for usual_name in _USUAL_NAMES[role]:
        found += [token for token, bare_name in bare_names.items() if bare_name == usual_name]
    return found + [token for token in tokens if token == _EXACT_NAMES.get(role)]


def ends_a_turn(token: str) -> bool:
    """Return whether a token's name says that it ends a turn of a chat, and not a document."""
    return token != _EXACT_NAMES["eos"] and _END_OF_TURN.search(token) is not None


def _roles_in_template(tokenizer: Json) -> dict[str, str]:
    """Return the roles that the template implies: it starts with BOS or CLS, and ends with EOS or SEP."""
    roles = {}
    pieces = template(tokenizer)
    if first := pieces[0].token:
        roles["cls" if lookalikes("cls", [first]) else "bos"] = first
    if last := pieces[-1].token:
        roles["sep" if lookalikes("sep", [last]) else "eos"] = last
    # The post-processors of BERT and RoBERTa name these two outright, each as a token and its id.
    for step in steps(tokenizer.get("post_processor")):
        for role in ("cls", "sep"):
            token, _id = step.get(role, ("", None))
            if token:
                roles[role] = token
    return roles
