"""Apply the settings `encode.bos_token` and `encode.eos_token`, which give those roles to other tokens.

A chat model's EOS is often the end of a turn, such as `<|im_end|>`, while documents should end with `<|endoftext|>`.
The user's choice changes the spec itself, and not only the framing, so that the exported tokenizer agrees with the ids:

1. The chosen token gets the role.
2. If the template has a token at that end, the chosen one replaces it: `<s> A </s>` becomes `<s> A <|endoftext|>`.
"""

import difflib
from dataclasses import replace

from pipeline.config import EncodeConfig
from pipeline.errors import ConfigError, some
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import TEXT_NAMES, Piece, template

# The index in a template of the piece that has each role.
_INDEX_OF_ROLE = {"bos": 0, "eos": -1}


def with_chosen_tokens(spec: Spec, encode: EncodeConfig) -> Spec:
    """Return the spec with the user's BOS and EOS. An unreadable one is returned as it is, for the rules to report."""
    chosen = {}
    for role, token in (("bos", encode.bos_token), ("eos", encode.eos_token)):
        has_role_already = role in spec.roles and spec.roles[role].token == token
        if token is not None and not has_role_already:
            chosen[role] = token
    if not chosen or not spec.is_readable:
        return spec

    # The real ids are not known yet, since the spec may still be a skeleton, or may not load.
    ids = spec.model_vocab | {content: token["id"] for content, token in spec.declared.items()}
    for role, token in chosen.items():
        if token not in ids:
            raise _unknown_token_error(spec, role, token)

    by_kind = dict(spec.files.by_kind)
    if post_processor := _changed_post_processor(spec, chosen, ids):
        by_kind[TOKENIZER] = replace(by_kind[TOKENIZER], data=spec.stored | {"post_processor": post_processor})
    return Spec.merge(replace(spec.files, by_kind=by_kind, chosen_roles=chosen))


def _changed_post_processor(spec: Spec, chosen: dict[str, str], ids: dict[str, int]) -> Json | None:
    """Return a post-processor with the chosen tokens at the template's ends, or None if it has no tokens there."""
    single = template(spec.stored)
    pair = template(spec.stored, pair=True)
    is_changed = False
    for role, token in chosen.items():
        index = _INDEX_OF_ROLE[role]
        old_token = single[index].token
        if old_token is None:  # the text itself is at this end
            continue
        for pieces in (single, pair):
            if pieces[index].token == old_token:
                pieces[index] = Piece(pieces[index].type_id, token=token, id=ids[token])
        is_changed = True
    return _post_processor(single, pair) if is_changed else None


def _unknown_token_error(spec: Spec, role: str, token: str) -> ConfigError:
    message = f"encode.{role}_token={token} is not a token of {spec.files.origin}."
    similar = difflib.get_close_matches(token, list(spec.declared), n=5, cutoff=0)
    if similar:
        return ConfigError(message, f"Give a token's exact string, such as {some(similar)}.")
    return ConfigError(message, f"It has no special tokens. Add one to it, or leave out encode.{role}_token.")


def _post_processor(single: list[Piece], pair: list[Piece]) -> Json:
    """Return the `post_processor` of a tokenizer.json that has these two templates."""
    definitions = {}
    for piece in single + pair:
        if piece.token:
            definitions[piece.token] = {"id": piece.token, "ids": [piece.id], "tokens": [piece.token]}
    return {
        "type": "TemplateProcessing",
        "single": [_template_entry(piece) for piece in single],
        "pair": [_template_entry(piece) for piece in pair],
        "special_tokens": definitions,
    }


def _template_entry(piece: Piece) -> Json:
    if piece.text is None:
        return {"SpecialToken": {"id": piece.token, "type_id": piece.type_id}}
    return {"Sequence": {"id": TEXT_NAMES[piece.text], "type_id": piece.type_id}}
