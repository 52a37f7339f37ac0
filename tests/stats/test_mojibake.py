"""Text that was decoded with the wrong encoding is told from healthy text that looks a little like it."""

import pytest

from pipeline.arrays import Ragged
from pipeline.stats.mojibake import has_mojibake


def marks(*texts):
    return has_mojibake(Ragged.from_bytes([text.encode() for text in texts])).tolist()


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["café", "voilà", "it\u2019s", "Größe", "Łódź", "Привет", "Ελλάδα", "مرحبا", "日本語", "한국어", "नमस्ते", "🙂"],
)
def test_utf8_that_was_read_as_another_encoding_is_found(text, encoding):
    assert marks(text, text.encode().decode(encoding, "replace"), text) == [False, True, False]


@pytest.mark.parametrize(
    "text",
    ["SÃO PAULO", "ação", "„Spaß“", "«\xa0café\xa0»", "NESCAFÉ®", "Úžas, výška, váš", "«perché»…", "全角\uff0c", "é"],
)
def test_healthy_text_is_not(text):
    assert marks(text) == [False]


def test_a_replacement_character_is_found():
    assert marks("a", "caf\ufffd") == [False, True]


def test_two_texts_do_not_make_mojibake_together():
    assert marks("IRMÃ", "© 2020") == [False, False]
