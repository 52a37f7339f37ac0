"""Read the steps of a tokenizer.json, and the template that its post-processor puts around a text.

tokenizer.json can write a template in three ways: TemplateProcessing, BertProcessing and RobertaProcessing. `template`
turns each into the same list of pieces. BERT's template for one text, for example, becomes:

    [Piece(0, token="[CLS]", id=101), Piece(0, text=0), Piece(0, token="[SEP]", id=102)]

We read the template instead of letting the library apply it, so that every engine is framed by the same code, and so
that the user can add or remove BOS and EOS.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.tokenizer.files import Json

# The names by which a template refers to the first text and the second.
TEXT_NAMES = ("A", "B")
# The keys under which a step of the type "Sequence" lists its steps. Each component has its own.
_SEQUENCE_KEYS = ("normalizers", "pretokenizers", "processors", "decoders")


@dataclass(frozen=True)
class Piece:
    """One position in a template, which is filled either by a text or by a token."""

    type_id: int  # the `token_type_ids` of this piece, by which a model like BERT tells two texts apart
    text: int | None = None  # 0 for the first text, and 1 for the second of a pair
    token: str | None = None
    id: int | None = None  # None for a text, and for a token that the template uses without defining it


class TemplateParts(NamedTuple):
    """A template's tokens before the first text, its pieces from the first text to the last, and the tokens after."""

    head: list[Piece]
    body: list[Piece]
    tail: list[Piece]


def steps(component: Json | None) -> Iterator[Json]:
    """Yield the steps of a normalizer, pre-tokenizer, post-processor or decoder, with nested sequences flattened."""
    if not component:
        return
    if component["type"] != "Sequence":
        yield component
        return
    for key in _SEQUENCE_KEYS:
        for inner in component.get(key, []):
            yield from steps(inner)


def template(tokenizer: Json, *, pair: bool = False) -> list[Piece]:
    """Return the pieces of a tokenizer.json's template for one text, or for a pair. Without one, they are the texts."""
    pieces = [Piece(0, text=0), Piece(1, text=1)] if pair else [Piece(0, text=0)]
    for step in steps(tokenizer.get("post_processor")):
        step_pieces = _pieces_of_step(step, pair)
        if not step_pieces:  # a step such as ByteLevel, which has no template
            continue
        # Of several templates, all apply to a single text, one around the other. For a pair we take the last.
        pieces = step_pieces if pair else _wrap(pieces, step_pieces)
    return pieces


def split_template(pieces: Sequence[Piece]) -> TemplateParts:
    """Split a template around its texts. In a faulty one that has no text, the first piece counts as the body."""
    text_indices = [index for index, piece in enumerate(pieces) if piece.text is not None] or [0]
    start = text_indices[0]
    end = text_indices[-1] + 1
    return TemplateParts(list(pieces[:start]), list(pieces[start:end]), list(pieces[end:]))


def _wrap(inner: list[Piece], outer: list[Piece]) -> list[Piece]:
    """Return `outer` with `inner` in place of its text, since a later step frames the result of an earlier one."""
    pieces = []
    for piece in outer:
        pieces += inner if piece.text == 0 else [piece]
    return pieces


def _pieces_of_step(step: Json, pair: bool) -> list[Piece]:
    if step["type"] in ("BertProcessing", "RobertaProcessing") and "cls" in step and "sep" in step:
        return _pieces_of_bert_step(step, pair)
    pieces = []
    # An entry looks like {"Sequence": {"id": "A", "type_id": 0}} or {"SpecialToken": {"id": "<s>", "type_id": 0}}.
    for entry in step.get("pair" if pair else "single", []):
        for entry_type, item in entry.items():
            type_id = item.get("type_id", 0)
            definition = step.get("special_tokens", {}).get(item["id"])
            if entry_type == "Sequence":
                pieces.append(Piece(type_id, text=1 if item["id"] == "B" else 0))
            elif definition is None or len(definition["tokens"]) != len(definition["ids"]):
                pieces.append(Piece(type_id, token=item["id"]))
            else:  # one entry may stand for several tokens
                for token, id in zip(definition["tokens"], definition["ids"], strict=True):
                    pieces.append(Piece(type_id, token=token, id=id))
    return pieces


def _pieces_of_bert_step(step: Json, pair: bool) -> list[Piece]:
    """Return the fixed template of a BertProcessing or RobertaProcessing step, which names only its two tokens."""
    cls_token, cls_id = step["cls"]
    sep_token, sep_id = step["sep"]
    sep = Piece(0, token=sep_token, id=sep_id)
    single = [Piece(0, token=cls_token, id=cls_id), Piece(0, text=0), sep]
    if not pair:
        return single
    if step["type"] == "RobertaProcessing":
        return [*single, sep, Piece(0, text=1), sep]
    return [*single, Piece(1, text=1), Piece(1, token=sep_token, id=sep_id)]
