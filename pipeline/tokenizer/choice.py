"""Give the roles of BOS and EOS to the tokens that the user chose, in the tokenizer itself, so that all agrees."""

import difflib
from dataclasses import replace

from pipeline.config import EncodeConfig
from pipeline.errors import ConfigError, some
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import Piece, template


def with_chosen_tokens(spec: Spec, encode: EncodeConfig) -> Spec:
    chosen = {
        role: token for role, token in (("bos", encode.bos_token), ("eos", encode.eos_token)) if token is not None
    }
    chosen = {
        role: token for role, token in chosen.items() if role not in spec.roles or spec.roles[role].token != token
    }
    if not chosen or spec.mistyped or any(file.problem for file in spec.files.by_kind.values()):
        return spec
    ids = spec.model_vocab | {content: token["id"] for content, token in spec.declared.items()}
    for role, token in chosen.items():
        if token not in ids:
            near = difflib.get_close_matches(token, list(spec.declared), n=5, cutoff=0)
            raise ConfigError(
                f"encode.{role}_token={token} is not a token of {spec.files.origin}.",
                f"Give a token's exact string, such as {some(near)}." if near else "It has no special tokens.",
            )
    forms = {"single": template(spec.stored), "pair": template(spec.stored, pair=True)}
    swaps = {}
    for role, edge in (("bos", 0), ("eos", -1)):
        if role in chosen and forms["single"][edge].token is not None:
            swaps[role] = Piece(0, token=chosen[role], id=ids[chosen[role]])
    by_kind = dict(spec.files.by_kind)
    if swaps:
        processor = _processor({name: _swapped(pieces, forms["single"], swaps) for name, pieces in forms.items()})
        by_kind[TOKENIZER] = replace(by_kind[TOKENIZER], data=spec.stored | {"post_processor": processor})
    return Spec.merge(replace(spec.files, by_kind=by_kind, chosen_roles=chosen))


def _swapped(pieces: list[Piece], single: list[Piece], swaps: dict[str, Piece]) -> list[Piece]:
    """What the template puts first, or last, plays the role. It is replaced at that end."""
    pieces = list(pieces)
    for role, edge in (("bos", 0), ("eos", -1)):
        if role in swaps and pieces[edge].token == single[edge].token:
            pieces[edge] = replace(swaps[role], type_id=pieces[edge].type_id)
    return pieces


def _processor(forms: dict[str, list[Piece]]) -> Json:
    def item(piece: Piece) -> Json:
        kind, name = ("SpecialToken", piece.token) if piece.text is None else ("Sequence", "AB"[piece.text])
        return {kind: {"id": name, "type_id": piece.type_id}}

    tokens = {
        p.token: {"id": p.token, "ids": [p.id], "tokens": [p.token]} for form in forms.values() for p in form if p.token
    }
    return {
        "type": "TemplateProcessing",
        **{name: list(map(item, form)) for name, form in forms.items()},
        "special_tokens": tokens,
    }
