"""Read the components of a tokenizer.json: its steps, and the templates of its post-processor."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.tokenizer.files import Json


@dataclass(frozen=True)
class Piece:
    """A place in a template: one token, or a text (0 for the first, 1 for its pair)."""

    type_id: int
    text: int | None = None
    token: str | None = None
    id: int | None = None


def steps(component: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer, post-processor or decoder, with sequences opened."""
    if component and component["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors", "decoders"):
            for inner in component.get(key, []):
                yield from steps(inner)
    elif component:
        yield component


def template(tokenizer: Json, *, pair: bool = False) -> list[Piece]:
    """The pieces of the single or pair template. A token that it leaves undefined has no id."""
    pieces = [Piece(0, text=0), Piece(1, text=1)] if pair else [Piece(0, text=0)]
    for step in steps(tokenizer.get("post_processor")):
        # Two processors in a row each frame a text; the later one wraps the earlier one's result.
        inner = pieces
        pieces = _pieces(step, pair) or pieces
        if pieces is not inner and not pair:
            pieces = [part for piece in pieces for part in (inner if piece.text == 0 else [piece])]
    return pieces


def _pieces(step: Json, pair: bool) -> list[Piece]:
    if step["type"] in ("BertProcessing", "RobertaProcessing") and "cls" in step and "sep" in step:
        cls, sep = (Piece(0, token=step[name][0], id=step[name][1]) for name in ("cls", "sep"))
        single = [cls, Piece(0, text=0), sep]
        if not pair:
            return single
        if step["type"] == "RobertaProcessing":
            return [*single, sep, Piece(0, text=1), sep]
        return [*single, Piece(1, text=1), Piece(1, token=sep.token, id=sep.id)]
    pieces = []
    for entry in step.get("pair" if pair else "single", []):
        for kind, item in entry.items():
            type_id = item.get("type_id", 0)
            defined = step.get("special_tokens", {}).get(item["id"])
            if kind == "Sequence":
                pieces.append(Piece(type_id, text=int(item["id"] == "B")))
            elif defined is None or len(defined["tokens"]) != len(defined["ids"]):
                pieces.append(Piece(type_id, token=item["id"]))
            else:
                pairs = zip(defined["tokens"], defined["ids"], strict=True)
                pieces += [Piece(type_id, token=token, id=id) for token, id in pairs]
    return pieces
