"""Numba is loaded only where words are read, and each kernel is compiled once, wherever a cache can be kept."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter

import pytest

from pipeline.selection.words import compiled
from tests.support import needs, texts

pytestmark = pytest.mark.long

PAGES = [" ".join(texts.prose()[start : start + 200]) for start in range(0, 1200, 200)]


def imports_numba(mill, command, **keys):
    needs.costly("start other programs")
    words = [sys.executable, "-X", "importtime", "-m", "pipeline", command, *mill.words(**keys)]
    log = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    return bool(re.search(r"\bnumba$", log, re.MULTILINE))


@pytest.mark.slow
def test_only_a_job_that_signs_imports_numba(mill):
    mill.write("a.jsonl", PAGES)
    assert not imports_numba(mill, "run")
    assert not imports_numba(mill, "select", select__dedup="exact")
    (mill.folder / "test.txt").write_text(PAGES[0])
    keys = {"select__dedup": "near", "select__quality": "[gopher]", "select__benchmarks": mill.folder / "test.txt"}
    assert imports_numba(mill, "select", **keys)
    assert not imports_numba(mill, "select", **keys, select__similarity=0.9)


@pytest.fixture
def nowhere_to_write(tmp_path, monkeypatch):
    """An installation and a home that cannot be written to. Files block the way, since root ignores permissions."""
    package = shutil.copytree(
        needs.ROOT / "pipeline", tmp_path / "site/pipeline", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copytree(needs.ROOT / "conf", package / "conf")
    (package / "selection/words/__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(compiled, "_FOLDER", package / "selection/words")
    monkeypatch.chdir(package.parent)  # `python -m` looks here first.
    return tmp_path / f"tmp/tokenmill-{os.getuid()}"


@pytest.mark.slow
def test_two_workers_compile_once_in_a_read_only_installation_without_a_home(mill, nowhere_to_write):
    for number, page in enumerate(PAGES):
        mill.write(f"{number}.jsonl", [page, f"{page} again"])
    mill.run()
    mill.environment = {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}

    announcements = []

    def compiled_kernels():
        shutil.rmtree(mill.out / "signatures", ignore_errors=True)
        done = mill.cli("select", select__dedup="near")
        assert done.returncode == 0, done.stderr
        assert "signing: 6 tasks with 2 workers" in done.stderr
        announcements.append(done.stderr.count("compiling the code that reads words"))
        return Counter(re.findall(rf"data saved to '{nowhere_to_write}/.*?/([\w.]+)-\d+\.py", done.stdout))

    first = compiled_kernels()
    assert "sketches._sketch" in first
    assert set(first.values()) == {1}
    assert not compiled_kernels()
    assert announcements == [1, 0]


def test_a_temporary_folder_that_others_can_write_to_is_not_used(nowhere_to_write):
    nowhere_to_write.mkdir()
    nowhere_to_write.chmod(0o777)
    assert compiled._cache_folder.__wrapped__() is None


def test_a_change_to_a_helper_in_another_file_outdates_the_cache(nowhere_to_write):
    before = compiled._cache_folder.__wrapped__()
    assert compiled._cache_folder.__wrapped__() == before
    (compiled._FOLDER / "hashing.py").write_text("BASE = 3")
    assert compiled._cache_folder.__wrapped__() != before


def test_a_kernel_works_without_any_cache(monkeypatch):
    monkeypatch.setattr(compiled, "_cache_folder", lambda: None)

    @compiled.kernel
    def last(values: compiled.Int64s) -> int:
        return values[-1]

    assert last([1, 2, 3]) == 3
