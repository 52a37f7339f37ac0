"""Find the header of a CSV or TSV file, and how its cells are separated."""

import csv
import io
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from pipeline.corpus.fields import Fields, spelling
from pipeline.corpus.hints import no_such_field
from pipeline.corpus.streams import UnreadableError

_HEADER_WITHIN_LINES = 20
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_MOST_WORDS_IN_A_NAME = 4


@dataclass(frozen=True)
class Header:
    """`padded`: it is written as `id, text`, which says that the rows have that space too."""

    line: int
    names: list[str]
    delimiter: str
    padded: bool


def find_header(head: bytes, format: str, fields: Fields) -> Header:
    """The first line that names the text field, with the delimiter that makes it do so."""
    corpus, field = fields.corpus, fields.texts[0]
    delimiters = corpus.delimiter or _DELIMITERS[format]
    widest: list[str] = []
    filled: dict[str, list[int]] = {delimiter: [] for delimiter in delimiters}  # each earlier line's cells
    for number, line in enumerate(head[: 1 << 16].splitlines()[:_HEADER_WITHIN_LINES], 1):
        for delimiter in delimiters:
            text = [line.decode("utf-8", "replace")]
            rows = csv.reader(text, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if corpus.quoted else csv.QUOTE_NONE)
            cells = next(rows, [])
            padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            cells = [cell.strip().strip('"') for cell in cells]
            if any(spelling(cells, path) is not None for path in field.paths):
                if _is_title(filled[delimiter], sum(map(bool, cells))):
                    return Header(number, cells, delimiter, padded)
                raise UnreadableError(
                    f"its header has {no_such_field(field, dict.fromkeys(widest))}. "
                    f"If line {number} is the header, remove the lines above it"
                )
            filled[delimiter].append(sum(map(bool, cells)))
            if len(cells) > len(widest) and (number == 1 or len(widest) < 2):
                widest = cells
    raise UnreadableError(f"its header has {no_such_field(field, dict.fromkeys(widest))}")


def _is_title(above: list[int], width: int) -> bool:
    """Whether lines with so many cells cannot be a header and its rows, one of which happens to say `text`."""
    if width > 1:
        return max(above, default=0) < width
    return not above or (max(above) <= 1 and not above[-1])


def guess_header(head: bytes, format: str) -> Header:
    """For a file whose fields nobody has named. If it starts with a row of text, its columns go by their numbers."""
    text = head[: 1 << 16].decode("utf-8", "replace")
    tables = {}
    for delimiter in _DELIMITERS[format]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = [(reader.line_num, cells) for cells in islice(reader, 200) if "".join(cells).strip()]
        widths = Counter(len(cells) for _, cells in rows)
        width = max(widths, key=lambda width: (widths[width], width), default=1)
        # The header has the delimiter too, which a mark that is only common in the texts does not.
        is_headed = width > 1 and any(len(cells) == width and _are_names(cells) for _, cells in rows[:3])
        tables[delimiter] = (is_headed, widths[width] * (width > 1)), width, rows
    delimiter = max(tables, key=lambda delimiter: tables[delimiter][0])
    _, width, rows = tables[delimiter]
    full = ((line, cells) for line, cells in rows if len(cells) == width and sum(map(bool, cells)) >= min(2, width))
    line, cells = next(full, (0, []))
    if not (cells and _are_names(cells)) or line > _HEADER_WITHIN_LINES:
        line, cells = 0, [""] * width
    names = [cell.strip().strip('"') for cell in cells]
    names = [name if name and names.count(name) == 1 else f"{name}{place}" for place, name in enumerate(names)]
    return Header(line, names, delimiter, padded=width > 1 and all(cell.startswith(" ") for cell in cells[1:]))


def _are_names(cells: list[str]) -> bool:
    return all(len(cell.split()) <= _MOST_WORDS_IN_A_NAME and len(cell.encode()) <= 64 for cell in cells)
