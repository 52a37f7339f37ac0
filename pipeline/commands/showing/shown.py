"""Turn stored rows into documents that a person can read, for `tokenmill show`.

A `Document` starts as a row's ids. `Decoder.fill_in` adds its text and its tokens, and `lay_out` prints it:

    a.jsonl, row 0: 5 tokens, 3 trained on
         0 - ⟦<|user|>⟧│Hi
         2 + Hello│⟨↵⟩
         4 + ⟦<|end|>⟧

Each line starts with the position of its first token, and with a sign that says whether the line is trained on.
Brackets tell the kinds of token apart. Colour only repeats what they say, so that nothing is lost in a log file.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np

from pipeline.arrays import Ints
from pipeline.encode import reader_of
from pipeline.encode.chat_readers import split_pair
from pipeline.encode.reader import RowReader
from pipeline.errors import plural
from pipeline.output.columns import IDS
from pipeline.output.snapshot import Snapshot
from pipeline.report.formatting import one_line, visible
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText, is_whitespace
from pipeline.version import FORMAT_VERSION

Kind = Literal["text", "whitespace", "special"]
_LEGEND = "│ separates tokens, ⟦special⟧, ⟨whitespace⟩; · is a space, → a tab, ↵ a line end"
_MASK_LEGEND = "A line with + is trained on, and one with - is not"
_PREFERENCE_LEGEND = "A line with - is the prompt, one with + the chosen answer, and one with x the rejected one"
_BRACKETS: dict[Kind, str] = {"text": "{}", "whitespace": "⟨{}⟩", "special": "⟦{}⟧"}
# ANSI codes: cyan, and bold magenta.
_COLOURS: dict[Kind, str] = {"whitespace": "36", "special": "1;35"}
# Where a token has one of the legend's characters itself, it is written as an escape such as \u2502.
_LEGEND_CHARACTER = re.compile("[│⟦⟧⟨⟩·→↵]")
_POSITION_WIDTH = 6
# The columns before a line's first token: its position, and its sign between two spaces.
_GUTTER_WIDTH = _POSITION_WIDTH + 3


class Document(msgspec.Struct, kw_only=True):
    """One row of an output, or one piece of a packed row. Its fields are the JSON of `show`."""

    # Where it came from. These are None for a pack that has no index.
    source: str | None
    row: int | None
    id: str | None
    text: str | None = None
    input_ids: list[int]
    # These three have an entry for each id.
    tokens: list[str] = []
    kinds: list[Kind] = []
    assistant_masks: list[int] | None = None
    # For a piece of a packed row: its source's name in the mix, its offset in its document, and its offset in the row.
    name: str | None = None
    start: int | None = None
    position: int = 0
    # For a preference pair: the three parts of its ids.
    prompt_ids: list[int] | None = None
    chosen_ids: list[int] | None = None
    rejected_ids: list[int] | None = None

    @classmethod
    def of_row(cls, row: dict[str, Any], reader: RowReader) -> "Document":
        columns: dict[str, Any] = reader.shown_columns(row)
        return cls(source=row["source"], row=row["row"], id=row["id"], input_ids=row[IDS], **columns)

    def set_pair(self, parts: list[int]) -> None:
        """Split the ids into those of the prompt and the two answers, which `parts` numbers 0, 1 and 2."""
        self.prompt_ids, self.chosen_ids, self.rejected_ids = split_pair(self.input_ids, parts).values()

    @property
    def signs(self) -> str:
        """A character for each token, which is printed before a line that starts with that token."""
        if self.prompt_ids is not None:
            return "-" * len(self.prompt_ids) + "+" * len(self.chosen_ids or ()) + "x" * len(self.rejected_ids or ())
        if self.assistant_masks:
            return "".join("+" if is_trained else "-" for is_trained in self.assistant_masks)
        return " " * len(self.input_ids)


class ShowResult(msgspec.Struct, frozen=True, kw_only=True):
    """What `show` found. `split`, `index` and `padding` are set only for a packed row."""

    format_version: int = FORMAT_VERSION
    dir: str
    snapshot: int
    split: str | None = None
    index: int | None = None
    padding: int = 0
    documents: list[Document]


@dataclass(frozen=True)
class Decoder:
    """Turns ids into text with a snapshot's tokenizer."""

    snapshot: Snapshot
    spec: Spec

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Decoder":
        return cls(snapshot, snapshot.spec())

    @cached_property
    def reader(self) -> RowReader:
        return reader_of(self.snapshot)

    def text(self, ids: Ints) -> str:
        tokens = self.snapshot.vocabulary(self.reader.shown_ids(ids).tolist())
        return TokenText.of_spec(self.spec).decode(tokens)

    def fill_in(self, document: Document) -> Document:
        """Set the document's `text`, `tokens` and `kinds`.

        Where a character is spread over several tokens, the last of them gets the character, and those before it are
        shown as their bytes.
        """
        token_text = TokenText.of_spec(self.spec)
        utf8 = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        document.text = self.text(np.array(document.input_ids, np.int64))
        for entry in self.snapshot.vocabulary(document.input_ids):
            token = utf8.decode(token_text.bytes_of(entry)) or token_text.of(entry)
            document.tokens.append(token)
            if entry in self.spec.special_texts:
                document.kinds.append("special")
            elif is_whitespace(token):
                document.kinds.append("whitespace")
            else:
                document.kinds.append("text")
        return document


def lay_out(result: ShowResult, width: int, *, coloured: bool) -> list[str]:
    """Return the lines that `show` prints, for a terminal of this width."""
    documents = result.documents
    if not documents:
        return [f"No document of {one_line(result.dir)} matches, in snapshot {result.snapshot}."]
    lines = []
    if result.index is not None:
        padding = f", then {plural(result.padding, 'token')} of padding" if result.padding else ""
        row = f"Row {result.index} of {result.split} in {one_line(result.dir)}"
        lines += [f"{row}: {plural(len(documents), 'piece')}{padding}.", ""]
    for document in documents:
        lines += [_heading(document), *_token_lines(document, width - _GUTTER_WIDTH, coloured), ""]
    lines.append(_LEGEND)
    if any(document.chosen_ids for document in documents):
        lines.append(_PREFERENCE_LEGEND)
    elif any(document.assistant_masks for document in documents):
        lines.append(_MASK_LEGEND)
    return lines


def _heading(document: Document) -> str:
    """Return a line such as "web: a.jsonl, row 3, id x7: 120 tokens from its token 2,048 on"."""
    heading = "" if document.name is None else f"{document.name}: "
    heading += "A piece" if document.source is None else f"{document.source}, row {document.row}"
    if document.id is not None:
        heading += f", id {document.id}"
    heading += f": {plural(len(document.input_ids), 'token')}"
    if document.start:
        heading += f" from its token {document.start:,} on"
    if document.assistant_masks is not None:
        heading += f", {sum(document.assistant_masks):,} trained on"
    return one_line(heading)


def _token_lines(document: Document, width: int, coloured: bool) -> Iterator[str]:
    """Yield a document's tokens in lines. A line ends when it is full, after a line end, or where the sign changes."""
    # Without a tokenizer, a document has only its ids.
    tokens = document.tokens or list(map(str, document.input_ids))
    kinds = document.kinds or ["text"] * len(tokens)
    signs = document.signs
    cells: list[str] = []
    line_start = 0
    line_width = 0
    for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        cell = _cell(token, kind)
        is_full = line_width + len(cell) > width
        if cells and (is_full or "\n" in tokens[index - 1] or signs[index] != signs[line_start]):
            yield _line(document.position + line_start, signs[line_start], cells)
            cells = []
            line_start = index
            line_width = 0
        line_width += len(cell) + len("│")
        if coloured and kind in _COLOURS:
            cell = f"\x1b[{_COLOURS[kind]}m{cell}\x1b[0m"
        cells.append(cell)
    if cells:
        yield _line(document.position + line_start, signs[line_start], cells)


def _cell(token: str, kind: Kind) -> str:
    escaped = _LEGEND_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], token)
    return _BRACKETS[kind].format(visible(escaped))


def _line(position: int, sign: str, cells: list[str]) -> str:
    return f"{position:>{_POSITION_WIDTH}} {sign} {'│'.join(cells)}"
