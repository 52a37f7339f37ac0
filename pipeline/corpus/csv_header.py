"""Find the header of a CSV or TSV file, and how its cells are separated."""

import csv
from dataclasses import dataclass

from pipeline.corpus.fields import Fields, spelling
from pipeline.corpus.hints import no_such_field
from pipeline.corpus.streams import UnreadableError

_HEADER_WITHIN_LINES = 20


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
    delimiters = corpus.delimiter or ("\t,;|" if format == "tsv" else ",;\t|")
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
