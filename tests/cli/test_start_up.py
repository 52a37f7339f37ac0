"""What a run pays for before it starts to tokenize."""

import subprocess
import sys

from tests.support import needs, texts


def test_a_run_does_not_import_the_code_that_selects_and_packs(mill):
    needs.costly("start other programs")
    mill.write("a.jsonl", texts.real())
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "run", *mill.words()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pipeline.build.worker" in imported
    assert not imported & {"pipeline.selection", "pipeline.write"}
