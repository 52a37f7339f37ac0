"""The commands with the oldest version that pyproject.toml allows of each dependency."""

import gzip
import json
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support import formats, needs, servers, texts
from tests.support.hub import Site
from tests.support.mill import contents

pytestmark = pytest.mark.lowest


def old(mill, command, code=0, **keys):
    words = [needs.environment("lowest", "test-lowest"), "-m", "pipeline", command, *mill.words(**keys)]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stdout


@pytest.fixture
def filled(mill):
    records = [{"id": number, "text": text} for number, text in enumerate(texts.real())]
    for name in ("a.jsonl", "a.csv", "a.parquet", "array.json", "stream.arrow"):
        mill.write(name, formats.WRITERS[name](records))
    mill.write("b.parquet.zst", formats.COMPRESSORS[".zst"](formats.parquet(pa.Table.from_pylist(records))))
    return mill


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_run_a_refresh_and_a_pack(filled, s3_port, bucket, place):
    root = bucket if place == "s3" else filled.folder
    filled.keys |= {"output__dir": f"{root}/out", "pack__dir": f"{root}/pack", "export__dir": f"{root}/export"}
    with servers.serving(servers.Relay(s3_port)) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", relay.url)
        old(filled, "run")
        filled.write("c.jsonl", ["later"])
        for command in ("run", "verify", "pack", "export"):
            old(filled, command)
        old(filled, "gc", gc__keep=1)
    assert pipeline.load(f"{root}/out").to_list() == filled.from_scratch()[0]
    commits = [head for head in relay.heads if head.startswith("put ") and "/out/state.json " in head]
    assert place == "disk" or (len(commits) > 1 and all("\nif-match:" in h or "\nif-none-match:" in h for h in commits))


def test_training_and_a_web_file_that_has_only_a_date(filled):
    with servers.serving(Site()) as site:
        site.commit({"a.jsonl.gz": gzip.compress((filled.corpus / "a.jsonl").read_bytes())})
        site.headers |= {"ETag": "", "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        filled.keys |= {"corpus__path": f"{site.url}/a.jsonl.gz", "tokenizer__path": None, "train__vocab_size": 600}
        filled.keys |= {"tokenizer": "byte-bpe"}
        old(filled, "run")
        site.requests.clear()
        assert "Nothing changed" in old(filled, "run")
        assert not [line for line in site.requests if line.startswith("GET")]


def test_a_selection_a_look_a_comparison_and_a_purge(mill):
    pages = texts.real(6)
    copies = {"same": pages[0], "near": pages[1] + " and one more line"}
    records = [
        {"id": id, "text": text, "language": "en" if id in copies else None}
        for id, text in ({f"page-{number}": text for number, text in enumerate(pages)} | copies).items()
    ]
    mill.write("a.jsonl", formats.WRITERS["a.jsonl"](records))
    evals, blocklist = mill.folder / "evals.txt", mill.folder / "takedowns.txt"
    evals.write_text(" ".join(pages[2].split()[40:70]))
    blocklist.write_text("page-3\n")
    mill.keys |= {"corpus__keep_fields": "language", "pack__dir": mill.folder / "pack"}
    old(mill, "run")

    selection = {"select__dedup": "near", "select__benchmarks": evals, "select__dir": mill.folder / "selection"}
    old(mill, "select", **selection)
    assert set(pq.read_table(mill.folder / "selection/removed.parquet")["id"].to_pylist()) == {"page-2", *copies}

    old(mill, "pack")
    assert json.loads(old(mill, "show", show__index=0, format="json"))["documents"][0]["id"].startswith("page-")
    for command, keys in [("show", {"show__text": "and one more line"}), ("compare", {"compare__by": "language"})]:
        assert old(mill, command, format="json", **keys) == mill.cli(command, format="json", **keys).stdout

    old(mill, "purge", code=7, corpus__blocklist=blocklist)  # the pack and the selection still hold the page
    old(mill, "pack")
    old(mill, "select", **selection)
    old(mill, "purge", corpus__blocklist=blocklist)
    assert [row["id"] for row in mill.rows()] == [record["id"] for record in records if record["id"] != "page-3"]
    assert not any(b"page-3" in data for data in contents(mill.out).values())
