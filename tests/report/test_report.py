"""report.html in a real browser, and the summary in a terminal."""

import os
import pty
import subprocess

import pytest

from tests.support import texts, tiny
from tests.support.browser import SCRIPT, opened
from tests.support.mill import COMMAND

pytestmark = pytest.mark.long

ESCAPES = "\x1b[31m[bold]"


@pytest.fixture
def hostile(mill, tmp_path):
    """Markup and escape sequences in a token, in a text and in a file name."""
    files = tiny.files()
    tokens = files["tokenizer.json"]["added_tokens"]
    tokens += [tiny.added(tokens[-1]["id"] + 1, SCRIPT), tiny.added(tokens[-1]["id"] + 2, ESCAPES)]
    mill.keys["tokenizer__path"] = tiny.save(tmp_path / "hostile", files)
    mill.write(f"{SCRIPT}{ESCAPES}.jsonl", [f"a {SCRIPT} {ESCAPES} b", *texts.real()])
    return mill


@pytest.mark.parametrize("width", [1280, 360])
def test_the_report_is_self_contained_fits_and_keeps_text_as_text(hostile, width):
    stats = hostile.run().stats
    with opened(hostile.out / "report.html", width) as page:
        assert page.locator("section h2").all_inner_texts()[:2] == ["Tonight's delivery", "Needs attention"]
        assert SCRIPT in page.inner_text("#attention")
        assert f"{SCRIPT}\\x1b[31m[bold].jsonl" in page.inner_text("#sources")
        assert f"{stats['tokens']:,}" in page.inner_text(".tiles")
        assert hostile.json("manifest")["fingerprint"] in page.inner_text("#provenance")
        assert max(bar.bounding_box()["height"] for bar in page.locator("#corpus .columns i").all()) > 100


def test_the_summary_fits_a_screen_and_shows_whitespace_and_escapes(hostile):
    done = hostile.cli()
    lines = done.stdout.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines[1:-1])) <= 100
    assert "\x1b" not in done.stdout + done.stderr
    assert "\\x1b[31m[bold]" in done.stdout
    assert "·×4" in done.stdout
    assert "↵" in done.stdout


def test_a_terminal_gets_a_bar_with_the_rate_the_tokens_and_the_time_left(mill):
    mill.write("a.jsonl", texts.real(40) * 200)
    ours, theirs = pty.openpty()
    environment = os.environ | {"TQDM_MININTERVAL": "0", "TQDM_NCOLS": "100", "TQDM_NROWS": "24"}
    with subprocess.Popen([*COMMAND, *mill.words()], stdout=subprocess.DEVNULL, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", 0) as terminal:  # Linux ends a terminal with EIO
            while data := terminal.read(4096):
                shown += data
    assert any(all(part in line for part in (b"%|", b" left", b"MB/s", b" tokens")) for line in shown.split(b"\r"))


def test_stats_works_from_the_output_alone_and_writes_the_report_again(mill):
    mill.write("a.jsonl", ["text"])
    stats, page = mill.run().stats, (mill.out / "report.html").read_bytes()
    (mill.out / "report.html").unlink()
    assert mill.statistics(corpus__path=None, tokenizer__path=None) == stats
    assert (mill.out / "report.html").read_bytes() == page
