"""Choose a few lines of text, and show how a tokenizer cuts them.

The figures say which candidate is cheaper, and these lines show why: one may cut numbers into single digits, and
another may need three tokens for each letter of a script. The lines of code and of numbers are fixed. Each script's
line comes from the sample, so that every script of the corpus can have one.
"""

import textwrap
from collections import Counter
from itertools import islice

from pipeline.commands.comparing.sample import Document
from pipeline.commands.comparing.scripts import NO_LETTERS, script_of_letter
from pipeline.report.compared import Piece
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

_FIXED_LINES = {
    "Code": "def area(self):\n    if self.width >= 0:\n        return self.width * row_height",
    "Numbers": "1234567 + 89.05 = 1,234,656.05 on 2026-07-31",
}
# The scripts with the most text get a line.
_MAX_SCRIPTS = 12
# A script's line is the best from the start of this many of its documents.
_DOCUMENTS_SEARCHED = 50
_CHARACTERS_SEARCHED = 1000
_LINE_CHARACTERS = 56


def choose_lines(documents: list[Document]) -> dict[str, str]:
    """Return each line under its title, which is "Code", "Numbers" or the name of a script."""
    lengths: Counter[str] = Counter()
    for document in documents:
        lengths[document.script] += len(document.text)
    del lengths[NO_LETTERS]
    return _FIXED_LINES | {script: _typical_line(documents, script) for script, _ in lengths.most_common(_MAX_SCRIPTS)}


def _typical_line(documents: list[Document], script: str) -> str:
    """Return the line with the most different letters of the script. That passes over markup, rules and headings."""
    texts = (document.text.strip() for document in documents if document.script == script)
    lines = []
    for text in islice(texts, _DOCUMENTS_SEARCHED):
        for line in text[:_CHARACTERS_SEARCHED].splitlines():
            lines += textwrap.wrap(line.strip(), _LINE_CHARACTERS)[:1]

    def different_letters(line: str) -> int:
        """Capitals do not count, or a heading could win."""
        return sum(script_of_letter(character) == script and not character.isupper() for character in set(line))

    return max(lines, key=different_letters)


def pieces_of(ids: list[int], spec: Spec) -> list[Piece]:
    """Return the text of each token. Tokens that share the bytes of a character form one piece."""
    token_text = TokenText.of_spec(spec)
    pieces = []
    pending: list[bytes] = []
    for count, token_id in enumerate(ids, 1):
        pending.append(token_text.bytes_of(spec.compiled.id_to_token(token_id) or ""))
        text = b"".join(pending).decode("utf-8", "replace")
        ends_inside_character = text.endswith("\N{REPLACEMENT CHARACTER}") and text.encode() != b"".join(pending)
        if not ends_inside_character or count == len(ids):
            pieces.append(Piece(text, len(pending)))
            pending = []
    return pieces
