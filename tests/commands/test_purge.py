"""A blocklist keeps records out at the cost of a refresh, and `purge` leaves no trace of them."""

import contextlib
import gzip
import json
import shutil
from itertools import count

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import ConfigError, CorpusError, DamagedError, RefusedError
from pipeline.read import blocklist, streams
from pipeline.storage.places import open_storage
from tests.support import formats, needs
from tests.support.crashes import crash_at
from tests.support.mill import cli, contents
from tests.support.takedowns import SECRET, block, ids_of, records

pytestmark = pytest.mark.long


@pytest.fixture
def made(mill):
    """Snapshot 1 is without the secret, and 2 and 3 have it."""
    for name, more in (("a", []), ("b", [SECRET]), ("c", [])):
        mill.write(f"{name}.jsonl", formats.lines([*more, *records(name)]))
        mill.run()
    return mill


def traces(root, token_ids):
    storage = open_storage(str(root))
    signs = [b"Zxyler", b"Juniper", SECRET["id"].encode(), np.array(token_ids[:12], "<u2").tobytes()]
    return sorted(path for path in storage.files() if any(sign in storage.read(path) for sign in signs))


def secret_ids(mill):
    return mill.show(show__id=SECRET["id"]).documents[0].input_ids


def test_a_changed_list_remakes_only_the_units_that_it_touches(made):
    for ids, units, matched in ((["b1", "nobody"], 1, 1), (["b1", "c0", "c2"], 1, 3), (["c2", "c0"], 0, 2), ([], 0, 0)):
        block(made, *ids)
        made.keys["corpus__restore_purged"] = True
        assert made.plan().units_to_do == units  # the earlier snapshots still have the other units
        result = made.run()
        assert (result.status, result.made) == ("published", units)
        assert made.result() == made.from_scratch()
        assert not set(ids) & set(ids_of(made))
        assert [reject["reason"] for reject in made.rejects()] == ["blocked"] * matched
        assert {"blocked": 0} | result.stats["records"] == {
            "read": 10,
            "empty": 0,
            "rejected": matched,
            "blocked": matched,
        }
        assert not [item for item in result.stats["attention"] if item["topic"] == "rejects"]
        assert made.run().status == "unchanged"
        assert made.verify().ok


@pytest.mark.slow
def test_any_history_of_lists_gives_what_a_build_from_scratch_gives(new_mill):
    ids = st.sets(st.sampled_from(["a0", "a1", "b0", "b2", "nobody"]), max_size=3)

    @settings(max_examples=8)
    @given(st.lists(st.tuples(ids, st.sampled_from(["run", "share", "gc"])), min_size=2, max_size=4))
    def check(steps):
        mill = new_mill()
        mill.keys["corpus__restore_purged"] = True
        for name in "ab":
            mill.write(f"{name}.jsonl", formats.lines(records(name)))
        mill.run()
        for listed, step in steps:
            block(mill, *listed)
            mill.run(**({"task__index": 0, "task__count": 2} if step == "share" else {}))
            if step == "gc":
                mill.gc(gc__keep=1)
        mill.run()
        assert ids_of(mill) == [record["id"] for record in records("a") + records("b") if record["id"] not in listed]

    check()


def test_one_segment_of_a_compressed_file_is_remade(mill, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 2000)
    mill.write("a.jsonl.gz", gzip.compress(formats.lines(records("a", 1000))))
    mill.keys["corpus__split_mb"] = 0.004
    before = mill.run().made
    block(mill, "a500")
    assert before > 3
    assert mill.run().made == 1
    assert mill.result() == mill.from_scratch()
    assert len(mill.rows()) == 999


def test_blocked_records_are_no_bad_ones_and_bad_ones_still_count(mill):
    mill.write("a.jsonl", formats.lines([{"id": 7, "text": "a number as id"}]))
    mill.write("b.jsonl", formats.lines(records("b")))
    block(mill, 7, "b0")
    assert mill.run(corpus__max_bad_fraction=0).documents == 2
    assert mill.rejects() == [{"source": name, "line": 1, "reason": "blocked"} for name in ("a.jsonl", "b.jsonl")]
    mill.write("b.jsonl", formats.lines(records("b")) + b"{\n")
    with pytest.raises(CorpusError, match="1 of 5 records") as error:
        mill.run()
    assert "blocked" not in error.value.message


@pytest.mark.parametrize("content", [b"a0\na2", b"\xef\xbb\xbfa0\r\n\r\n a2\t\r\na0\r\n", b"a2\ra0\r"])
def test_a_list_as_people_save_it_and_inside_the_corpus(mill, content):
    mill.write("a.jsonl", formats.lines(records("a")))
    mill.run(corpus__blocklist=mill.write("blocked.txt", content))
    assert ids_of(mill) == ["a1"]
    assert mill.json("manifest")["blocklist"]["matched"] == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("a0".encode("utf-16"), "UTF-8"),
        ("a0".encode("utf-16-le"), "UTF-16"),
        (b"a" * 99, "more"),
    ],
)
def test_a_list_that_cannot_be_read_is_refused(mill, monkeypatch, content, message):
    monkeypatch.setattr(blocklist, "_MOST_BYTES", 50)
    mill.write("a.jsonl", ["text"])
    if content:
        (mill.folder / "list").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        mill.run(corpus__blocklist=mill.folder / "list")
    assert not mill.out.exists()


def test_no_vocabulary_is_learned_from_a_blocked_record(mill):
    text = (needs.ROOT / "README.md").read_text()
    mill.write("a.jsonl", formats.lines([{"id": "a", "text": "Zxyler " * 999}, {"id": "b", "text": text}]))
    mill.keys |= {"tokenizer__path": None, "tokenizer__preset": "byte-bpe", "train__vocab_size": 300}
    block(mill, "a")
    mill.run()
    assert "xyl" not in (mill.out / "tokenizer/tokenizer.json").read_text()


def test_after_a_purge_no_byte_of_the_output_holds_the_document(made):
    ids, first = secret_ids(made), made.rows(made.out / "snapshots/000001")
    made.select(select__dedup="near")
    signed = set(made.out.glob("signatures/*"))
    datasets.load_from_disk(made.out).map(lambda row: {"n": 1})
    made.write("b.jsonl", formats.lines([SECRET, *records("b", 4)]))
    made.run(task__index=0, task__count=1)
    for left in (".tokenmill/scratch/tokenmill-other.1-2-3", "parts/tmpab12cd34", "slurm/tokenmill-1/0.log"):
        (made.out / left).parent.mkdir(parents=True, exist_ok=True)
        (made.out / left).write_text(SECRET["text"])
    (made.out / "notes.txt").write_text("mine")
    assert {"stats.json", "report.html", "snapshots/000002/stats.json"} < set(traces(made.out, ids))
    block(made, SECRET["id"], "no such id")
    result = made.purge()
    assert traces(made.out, ids) == []
    assert (result.made, result.matched, result.unmatched, result.foreign) == (1, 1, ["no such id"], ["notes.txt"])
    assert (result.held, result.dropped, result.kept, result.snapshot) == ([2, 3], [2, 3], [1, 4], 4)
    assert len(signed - set(made.out.glob("signatures/*"))) == len(signed) // 3
    assert made.result() == made.from_scratch()
    assert made.verify().ok
    assert made.rows(made.out / "snapshots/000001") == first
    assert made.verify(snapshot=1).ok
    again = made.purge()
    assert (again.made, again.files, again.dropped, again.held, again.matched) == (0, [], [], [2, 3], 1)


@pytest.mark.parametrize("key", ["purge__dry_run", "gc__dry_run"])
def test_a_dry_run_names_what_would_go_and_changes_nothing(made, key):
    block(made, SECRET["id"], "typo")
    before, planned = contents(made.out), made.purge(**{key: True})
    assert contents(made.out) == before
    done = made.purge()
    assert (planned.files, planned.made, planned.held, planned.unmatched) == (done.files, 1, [2, 3], ["typo"])


def test_a_dry_run_says_that_the_current_snapshot_would_be_replaced(made):
    block(made, SECRET["id"])
    assert "would replace snapshot 3." in made.cli("purge", purge__dry_run=True).stdout
    made.purge()
    assert "would replace" not in made.cli("purge", purge__dry_run=True).stdout


def test_a_pinned_snapshot_goes_only_with_consent(made):
    ids = secret_ids(made)
    made.pin(snapshot=1), made.pin(snapshot=2)
    block(made, SECRET["id"])
    before = contents(made.out)
    assert "purge.drop_pinned=true: snapshot 2." in made.cli("purge", purge__dry_run=True).stdout
    with pytest.raises(RefusedError, match=r"(?s)documents: 2\..*purge.drop_pinned"):
        made.purge()
    assert contents(made.out) == before
    done = made.purge(purge__drop_pinned=True)
    assert done.kept == [1, 4]
    assert traces(made.out, ids) == []
    assert done.pinned == [2]


@pytest.mark.slow
def test_a_purge_that_is_killed_at_any_write_is_finished_by_the_next(made):
    ids, old = secret_ids(made), made.rows()
    block(made, SECRET["id"])
    made.run(task__index=0, task__count=1)
    new, start = made.from_scratch()[0], shutil.copytree(made.out, made.folder / "start")
    for number in count():
        shutil.rmtree(made.out)
        shutil.copytree(start, made.out)
        if not crash_at(number, made.purge):
            break
        assert made.rows() in (old, new)
        assert made.purge().held == [2, 3]
        assert traces(made.out, ids) == []
        assert made.rows() == new
    assert number > 40


def test_what_cannot_be_checked_is_dropped(made):
    (made.out / "snapshots/000001/manifest.json").write_text("{")
    made.run(corpus__id_field="url", output__rebuild=True)
    block(made, SECRET["id"])
    assert made.purge(output__rebuild=True).dropped == [1, 2, 3, 4]
    assert b"Zxyler" not in b"".join(contents(made.out).values())


def test_a_blocked_document_stays_out_without_the_list_even_if_the_manifest_is_damaged(made):
    block(made, "a1")
    made.run()
    assert made.plan(corpus__blocklist=None).publishes is False
    max(made.out.glob("snapshots/*/manifest.json")).write_text("{")
    made.run(corpus__blocklist=None, output__rebuild=True)
    assert "a1" not in ids_of(made)


def test_a_damaged_part_of_the_current_snapshot_stops_a_purge_until_it_is_made_again(made):
    block(made, SECRET["id"])
    made.purge()
    part = made.out / made.json("manifest")["parts"][-1]["path"]
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(DamagedError, match="(?s)damaged part.*tokenmill verify"):
        made.purge()
    assert not made.verify().ok
    assert made.purge().made == 1


def test_a_purge_needs_ids_and_an_output(mill):
    mill.write("a.jsonl", ["text"])
    for ids, message in (([], "no id"), (["a"], "not an output")):
        block(mill, *ids)
        with pytest.raises(ConfigError, match=message):
            mill.purge()
    assert not mill.out.exists()


@pytest.mark.slow
def test_verify_finds_the_packs_and_exports_that_hold_a_purged_document(made):
    def verify(key, folder):
        done = cli("verify", f"{key}.dir={made.folder / folder}", "format=json")
        return done.returncode, " ".join(json.loads(done.stdout)["problems"])

    with contextlib.chdir(made.folder):  # they record the output by a relative path
        for name, keys in {"all": {}, "early": {"snapshot": 1}, "short": {"select__max_tokens": 20}}.items():
            made.pack(output__dir="out", pack__dir=f"pack-{name}", **keys)
            made.export(output__dir="out", export__dir=f"export-{name}", **keys)
    assert verify("pack", "pack-all") == (0, "")
    made.gc(gc__keep=2)
    block(made, SECRET["id"])
    with pytest.raises(DamagedError, match="pack-all"):
        made.purge()
    held = (7, f"it was made from snapshot 3 of out, and holds documents that have been purged: {SECRET['id']}")
    assert verify("pack", "pack-all") == verify("output", "pack-all") == held
    assert verify("pack", "pack-early") == verify("pack", "pack-short") == (0, "")
    assert "which held" in verify("export", "export-all")[1]
    assert "may have" in verify("export", "export-early")[1]
    assert not made.verify(pack__dir=made.folder / "pack-all").ok
    made.pack(pack__dir=made.folder / "pack-all")
    assert made.verify(pack__dir=made.folder / "pack-all").ok
    data = next(made.folder.glob("pack-all/train/*.arrow"))
    data.write_bytes(data.read_bytes()[::-1])
    assert "does not have its checksum" in verify("pack", "pack-all")[1]


def test_verify_does_not_pass_what_it_cannot_check(mill):
    mill.write("a.jsonl", formats.lines({"url": record["id"], "text": record["text"]} for record in records("a")))
    mill.run()
    mill.keys["pack__dir"] = mill.folder / "pack"
    mill.pack()
    block(mill, "a1")
    with pytest.raises(DamagedError, match="which held"):
        mill.purge(corpus__id_field="url", output__rebuild=True)
    assert "which held" in mill.verify(output__dir=None).problems[0]
    mill.pack()
    moved = mill.out.rename(mill.folder / "moved")
    assert "not found" in mill.verify(output__dir=None).problems[0]
    assert mill.cli("verify", output__dir=moved).stdout == f"These are sound: {moved}, {mill.folder / 'pack'}.\n"


def test_an_id_with_spaces_and_a_plain_file_can_be_named(mill):
    mill.write("a.jsonl", formats.lines([{"id": "d20 ", "text": "one"}, {"id": "d21", "text": "two"}]))
    mill.write("notes/b.txt", "three")
    mill.run()
    block(mill, "d20 ", "notes/b.txt")
    assert mill.purge().matched == 2
    assert mill.texts() == ["two"]


@pytest.mark.parametrize("later", [["a1"], []])
def test_an_id_that_a_list_loses_stays_out(made, later):
    block(made, "a1", "d0")
    made.purge() if later else made.run()
    block(made, *later)
    made.write("d.jsonl", formats.lines(records("d")))
    made.run()
    assert [reject["source"] for reject in made.rejects()] == ["a.jsonl", "d.jsonl"]


def test_a_list_that_a_spreadsheet_saved(made):
    (path := made.folder / "ids.csv").write_text('"id"\r\n"a1"\r\na2,\r\n')
    made.run(corpus__blocklist=path)
    assert ids_of(made)[:2] == ["a0", SECRET["id"]]
    path.write_text("id;reason\na1;asked\n")
    with pytest.raises(ConfigError, match="ids.csv is a table"):
        made.run(corpus__blocklist=path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [('"a1"\na2\nb,c\n', ["a1", "a2", "b,c"]), ('"b,c"', ["b,c"]), ("a1,asked\n", "a table"), ('["a1"]', "JSON")],
)
def test_a_list_is_known_by_its_content_whatever_its_name(tmp_path, content, expected):
    (path := tmp_path / "ids.txt").write_text(content)
    if isinstance(expected, list):
        assert blocklist.read_ids(str(path)) == expected
    else:
        with pytest.raises(ConfigError, match=expected):
            blocklist.read_ids(str(path))


def test_a_rejected_conversation_is_purged_too(mill):
    (template := mill.folder / "t.jinja").write_text(
        "{% for m in messages %}{{ raise_exception(m.content) if 'lives at' in m.content }}<|user|>{{ m.role }}\n"
        "{{ m.content }}</s>{% endfor %}{{ '<|user|>assistant\n' if add_generation_prompt }}"
    )
    mill.write("a.jsonl", formats.lines(record | {"answer": "yes"} for record in (SECRET, *records("a"))))
    mill.keys |= {"corpus__completion_field": "answer", "chat__template": template}
    mill.run(corpus__max_bad_fraction=1)
    assert "rejects.jsonl" in traces(mill.out, [1] * 12)
    block(mill, SECRET["id"])
    assert mill.purge().held == [1]
    assert traces(mill.out, [1] * 12) == []


@pytest.mark.slow
def test_a_purge_in_a_bucket(mill, bucket):
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    root = mill.keys["output__dir"] = f"{bucket}/out"
    mill.run()
    mill.select(select__dedup="exact")
    ids = secret_ids(mill)
    assert traces(root, ids)
    open_storage(bucket).swap("blocked.txt", SECRET["id"].encode(), None)
    assert mill.purge(corpus__blocklist=f"{bucket}/blocked.txt").dropped == [1]
    assert traces(root, ids) == []
    assert not open_storage(root).files("signatures")
    assert mill.verify().documents == 3


@pytest.mark.xdist_group("slurm")
def test_a_purge_on_slurm_waits_and_deletes_the_logs(made, cluster):
    ids = secret_ids(made)
    block(made, SECRET["id"])
    result = made.purge(executor__name="slurm", executor__wait=False)
    assert (result.made, result.dropped) == (1, [2, 3])
    assert any(path.startswith("slurm/") for path in result.files)
    assert traces(made.out, ids) == []
