"""Rows as documents that a person can read. Signs tell the kinds of token apart, and colour only repeats them."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np

from pipeline.arrays import Ints, Ragged
from pipeline.errors import plural
from pipeline.output.columns import IDS, MASKS, PAIR_PARTS
from pipeline.output.manifest import Manifest
from pipeline.output.snapshot import Snapshot
from pipeline.report.terminal import one_line, visible
from pipeline.selection.documents import inside_framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText, is_whitespace
from pipeline.version import FORMAT_VERSION

Kind = Literal["text", "whitespace", "special"]
_LEGEND = "│ parts tokens, ⟦special⟧, ⟨whitespace⟩; · is a space, → a tab and ↵ a line end"
_MASK_LEGEND = "A line with + is trained on, and one with - is not"
_BRACKETS: dict[Kind, str] = {"text": "{}", "whitespace": "⟨{}⟩", "special": "⟦{}⟧"}
_COLOURS: dict[Kind, str] = {"text": "", "whitespace": "36", "special": "1;35"}
_OUR_SIGNS = re.compile("[│⟦⟧⟨⟩·→↵]")
_GUTTER = 9


class Document(msgspec.Struct, kw_only=True):
    """`tokens` and `kinds` have an entry for each id.

    A piece of a packed row has the `name` of its source in the mix, the `start` of the piece in its
    document, and its `position` in the row. What a pack without an index does not say is None.
    """

    source: str | None
    row: int | None
    id: str | None
    text: str | None = None
    input_ids: list[int]
    tokens: list[str] = []
    kinds: list[Kind] = []
    assistant_masks: list[int] | None = None
    name: str | None = None
    start: int | None = None
    position: int = 0
    prompt_ids: list[int] | None = None
    chosen_ids: list[int] | None = None
    rejected_ids: list[int] | None = None

    @classmethod
    def of_row(cls, row: dict[str, Any], manifest: Manifest) -> "Document":
        document = cls(source=row["source"], row=row["row"], id=row["id"], input_ids=row[IDS])
        if manifest.is_chat and MASKS in row:
            document.assistant_masks = row[MASKS]
        elif manifest.is_chat:
            document.set_pair(row[PAIR_PARTS.name])
        return document

    def set_pair(self, parts: list[int]) -> None:
        """`parts` says of each id whether it is of the prompt, the chosen answer or the rejected one."""
        self.prompt_ids, self.chosen_ids, self.rejected_ids = (
            [id for id, part in zip(self.input_ids, parts, strict=True) if part == number] for number in range(3)
        )

    @property
    def signs(self) -> str:
        """What stands before a line that starts with each token."""
        if self.prompt_ids is not None:
            return "-" * len(self.prompt_ids) + "+" * len(self.chosen_ids or ()) + "x" * len(self.rejected_ids or ())
        return "".join(map("-+".__getitem__, self.assistant_masks or ())) or " " * len(self.input_ids)


class ShowResult(msgspec.Struct, frozen=True, kw_only=True):
    """`split`, `index` and `padding` are those of a packed row."""

    format_version: int = FORMAT_VERSION
    dir: str
    snapshot: int
    split: str | None = None
    index: int | None = None
    padding: int = 0
    documents: list[Document]


@dataclass(frozen=True)
class Decoder:
    snapshot: Snapshot
    spec: Spec

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Decoder":
        return cls(snapshot, snapshot.spec())

    def text(self, ids: Ints) -> str:
        """Without the tokens that frame it. Those of a conversation are its template's, and stay."""
        framing = [] if self.snapshot.manifest.is_chat else self.snapshot.manifest.framing_ids
        (start,), (end,) = inside_framing(Ragged(ids, np.array([0, len(ids)])), framing)
        return TokenText.of_spec(self.spec).decode(self.snapshot.vocabulary(ids[start:end].tolist()))

    def fill_in(self, document: Document) -> Document:
        """A token that is the start of a character is given as its bytes, and the last one gets the character."""
        token_text = TokenText.of_spec(self.spec)
        utf8 = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        document.text = self.text(np.array(document.input_ids, np.int64))
        for entry in self.snapshot.vocabulary(document.input_ids):
            token = utf8.decode(token_text.bytes_of(entry)) or token_text.of(entry)
            is_special = entry in self.spec.special_texts
            document.tokens.append(token)
            document.kinds.append("special" if is_special else "whitespace" if is_whitespace(token) else "text")
        return document


def lay_out(result: ShowResult, width: int, *, coloured: bool) -> list[str]:
    documents = result.documents
    lines = []
    if result.index is not None:
        padding = f", then {plural(result.padding, 'token')} of padding" if result.padding else ""
        row = f"Row {result.index} of {result.split} in {one_line(result.dir)}"
        lines += [f"{row}: {plural(len(documents), 'piece')}{padding}.", ""]
    if not documents:
        return [f"No document of {one_line(result.dir)} matches, in snapshot {result.snapshot}."]
    for document in documents:
        lines += [_heading(document), *_token_lines(document, width - _GUTTER, coloured), ""]
    lines.append(_LEGEND)
    if any(document.chosen_ids for document in documents):
        return [*lines, "A line with - is the prompt, one with + the chosen answer, and one with x the rejected one"]
    return [*lines, _MASK_LEGEND] if any(document.assistant_masks for document in documents) else lines


def _heading(document: Document) -> str:
    place = "A piece" if document.source is None else f"{document.source}, row {document.row}"
    words = [
        "" if document.name is None else f"{document.name}: ",
        place,
        "" if document.id is None else f", id {document.id}",
        f": {plural(len(document.input_ids), 'token')}",
        f" from its token {document.start:,} on" if document.start else "",
        "" if document.assistant_masks is None else f", {sum(document.assistant_masks):,} trained on",
    ]
    return one_line("".join(words))


def _token_lines(document: Document, width: int, coloured: bool) -> Iterator[str]:
    """A line starts with the position of its first token. It ends with the text's line, or where the mask changes."""
    tokens = document.tokens or list(map(str, document.input_ids))
    kinds = document.kinds or ["text"] * len(tokens)
    signs = document.signs
    cells: list[str] = []
    first = used = 0
    for place, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        cell = _BRACKETS[kind].format(visible(_OUR_SIGNS.sub(lambda sign: ascii(sign[0])[1:-1], token)))
        if cells and (used + len(cell) > width or "\n" in tokens[place - 1] or signs[place] != signs[first]):
            yield _line(document.position + first, signs[first], cells)
            cells = []
            first = place
            used = 0
        cells.append(f"\x1b[{_COLOURS[kind]}m{cell}\x1b[0m" if coloured and _COLOURS[kind] else cell)
        used += len(cell) + 1
    if cells:
        yield _line(document.position + first, signs[first], cells)


def _line(position: int, sign: str, cells: list[str]) -> str:
    return f"{position:>{_GUTTER - 3}} {sign} {'│'.join(cells)}"
