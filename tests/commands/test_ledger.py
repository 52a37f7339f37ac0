"""An output's ledger keeps takedowns out: without the list, under another id, and in another row."""

import shutil
from itertools import count

import pytest

from pipeline.build import part_search
from pipeline.errors import DamagedError, GateError, RefusedError
from tests.support import formats
from tests.support.crashes import crash_at
from tests.support.mill import contents
from tests.support.takedowns import SECRET, block, ids_of, records

pytestmark = pytest.mark.long

MIRROR = SECRET | {"id": "mirror"}


def has_secret(mill):
    return any(b"Zxyler" in data for data in contents(mill.out).values())


def blocked(mill):
    return [(reject["source"], reject["line"]) for reject in mill.rejects() if reject["reason"] == "blocked"]


@pytest.fixture
def purged(mill):
    """The secret is purged and still in the corpus, and later runs are not given the list."""
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.run()
    block(mill, SECRET["id"])
    mill.purge()
    del mill.keys["corpus__blocklist"]
    return mill


def test_a_run_without_the_list_brings_nothing_back(purged):
    result = purged.run()
    assert (result.status, result.made) == ("unchanged", 0)
    purged.write("a.jsonl", formats.lines([*records("a"), SECRET | {"text": "Zxyler, edited"}]))
    purged.run(task__index=0, task__count=1)
    assert not has_secret(purged)
    purged.run()
    assert blocked(purged) == [("a.jsonl", 4)]
    purged.run(output__rebuild=True, encode__bos=True)
    assert ids_of(purged) == ["a0", "a1", "a2"]
    assert not has_secret(purged)


def test_the_ledger_has_neither_the_id_nor_the_text(purged):
    ledger = (purged.out / "purged.json").read_text()
    assert SECRET["id"] not in ledger
    assert "Zxyler" not in ledger
    assert purged.json("tokenmill")["format_version"] == 3


def test_an_output_without_takedowns_has_no_ledger_and_keeps_its_format(mill):
    mill.write("a.jsonl", ["text"])
    mill.run()
    assert not (mill.out / "purged.json").exists()
    assert mill.json("tokenmill")["format_version"] == 1


def test_a_refresh_with_the_same_takedowns_searches_no_part(purged, monkeypatch):
    monkeypatch.setattr(part_search, "read_part", lambda *_: pytest.fail("a part was read"))
    purged.write("b.jsonl", formats.lines(records("b")))
    assert purged.run().made == 1
    assert purged.run().status == "unchanged"


def test_each_purge_needs_only_its_own_ids(purged):
    block(purged, "a1")
    result = purged.purge()
    assert (result.matched, result.unmatched) == (1, [])
    assert ids_of(purged) == ["a0", "a2"]


def test_a_purge_leaves_the_snapshots_of_a_document_that_is_only_blocked(mill):
    mill.write("a.jsonl", formats.lines(records("a")))
    mill.run()
    mill.write("b.jsonl", formats.lines([SECRET]))
    block(mill, "a1")
    mill.run()
    block(mill, SECRET["id"])
    assert mill.purge().kept == [1, 3]
    assert ids_of(mill) == ["a0", "a2"]


@pytest.mark.parametrize("keys", [{}, {"output__rebuild": True, "encode__bos": True}], ids=["refresh", "other recipe"])
def test_a_recrawled_copy_is_dropped_and_listed(purged, keys):
    purged.write("b.jsonl", formats.lines([*records("b", 1), MIRROR]))
    assert purged.run(**keys).status == "published"
    assert ids_of(purged) == ["a0", "a1", "a2", "b0"]
    assert blocked(purged) == [("a.jsonl", 1), ("b.jsonl", 2)]
    assert not has_secret(purged)
    assert purged.run(**keys).status == "unchanged"


def test_a_document_that_had_left_the_corpus_is_known_by_its_tokens_and_then_by_its_text(mill):
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.run()
    mill.write("a.jsonl", formats.lines(records("a")))
    block(mill, SECRET["id"])
    mill.purge()
    mill.write("b.jsonl", formats.lines([MIRROR]))
    for keys in ({}, {"output__rebuild": True, "encode__bos": True}):
        mill.run(**keys)
        assert blocked(mill) == [("b.jsonl", 1)]
        assert not has_secret(mill)


def test_purge_drops_the_copies_that_the_output_has_and_those_that_are_new(mill):
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.write("b.jsonl", formats.lines([MIRROR]))
    mill.run()
    mill.write("c.jsonl", formats.lines([{"text": SECRET["text"]}]))
    block(mill, SECRET["id"])
    assert mill.purge(purge__dry_run=True).copies == ["b.jsonl:0 (mirror)"]
    assert mill.purge().copies == ["b.jsonl:0 (mirror)"]
    assert blocked(mill) == [("a.jsonl", 1), ("b.jsonl", 1), ("c.jsonl", 1)]
    assert not has_secret(mill)


@pytest.mark.parametrize("was_blocked", [True, False])
def test_a_copy_goes_although_no_snapshot_ever_held_the_listed_document(mill, was_blocked):
    mill.write("a.jsonl", formats.lines([MIRROR, *records("a")]))
    mill.run()
    mill.write("b.jsonl", formats.lines([SECRET]))
    block(mill, SECRET["id"])
    if was_blocked:
        mill.run()
        assert "mirror" in ids_of(mill)
    result = mill.purge()
    assert ids_of(mill) == ["a0", "a1", "a2"]
    assert result.kept == [2 + was_blocked]
    assert not has_secret(mill)


def test_a_copy_of_a_conversation_is_dropped_whole(mill):
    (template := mill.folder / "t.jinja").write_text(
        "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
        "{{ '<|user|>assistant\n' if add_generation_prompt }}"
    )
    mill.keys |= {"corpus__completion_field": "answer", "chat__template": template}
    mill.write("a.jsonl", formats.lines(record | {"answer": "yes"} for record in (SECRET, *records("a"))))
    mill.run()
    mill.write("a.jsonl", formats.lines(record | {"answer": "yes"} for record in (*records("a"), MIRROR)))
    block(mill, SECRET["id"])
    mill.purge()
    assert ids_of(mill) == ["a0", "a1", "a2"]
    assert blocked(mill) == [("a.jsonl", 4)]


@pytest.mark.parametrize("has_ids", [True, False])
def test_keep_copies_lets_copies_stay_and_come_in(mill, has_ids):
    def record(id):
        return SECRET | {"id": id if has_ids else None}

    mill.write("a.jsonl", formats.lines([record("first"), record("second")]))
    mill.run()
    block(mill, "first" if has_ids else "a.jsonl:0")
    assert len(mill.purge(purge__keep_copies=True).copies) == 1
    mill.write("b.jsonl", formats.lines([record("third"), {"text": "other"}]))
    assert mill.run().documents == 1
    assert mill.run(purge__keep_copies=True).documents == 3
    assert blocked(mill) == [("a.jsonl", 1)]


@pytest.mark.parametrize("listed", [None, [], ["a1"]])
def test_restore_purged_lets_back_what_the_list_lacks_with_its_copies(purged, listed):
    purged.write("b.jsonl", formats.lines([MIRROR]))
    purged.run()
    if listed is not None:
        block(purged, *listed)
    purged.run(corpus__restore_purged=True)
    expected = [id for id in (SECRET["id"], "a0", "a1", "a2", "mirror") if id not in (listed or [])]
    assert ids_of(purged) == expected
    assert purged.run(corpus__blocklist=None).status == "unchanged"


@pytest.mark.parametrize("command", ["run", "purge"])
def test_a_document_that_is_listed_by_its_row_does_not_come_back_by_moving(mill, command, caplog):
    mill.keys["purge__keep_copies"] = True
    mill.write("a.jsonl", ["one", "Zxyler", "three"])
    mill.run()
    block(mill, "a.jsonl:1")
    getattr(mill, command)()
    mill.write("a.jsonl", ["zero", "one", "Zxyler", "three"])
    mill.run()
    assert mill.texts() == ["zero", "three"]
    assert "another text has taken the place of 1 document" in caplog.text
    # The row stays blocked, but what merely passed through it does not.
    mill.write("a.jsonl", ["first", "zero", "one", "Zxyler", "three"])
    mill.run(corpus__blocklist=None)
    assert mill.texts() == ["first", "one", "three"]
    block(mill, "a.jsonl:3")
    mill.run(corpus__restore_purged=True)
    assert mill.texts() == ["first", "zero", "one", "three"]


@pytest.mark.parametrize("command", ["run", "purge"])
@pytest.mark.parametrize("blank_id", ["", " "])
def test_a_document_with_a_blank_id_goes_by_its_row(mill, command, blank_id):
    mill.write("a.csv", f"id,text\na,one\n{blank_id},Zxyler\n{blank_id},three\n")
    mill.run()
    block(mill, "a.csv:1")
    getattr(mill, command)()
    assert mill.texts() == ["one", "three"]
    assert blocked(mill) == [("a.csv", 3)]


def test_a_blocked_file_does_not_come_back_by_being_renamed(mill):
    mill.write("a.txt", "kept")
    path = mill.write("b.txt", "Zxyler")
    block(mill, "b.txt")
    mill.run()
    path.rename(mill.corpus / "c.txt")
    mill.run(corpus__max_removed_fraction=1)
    assert mill.texts() == ["kept"]


def test_a_row_means_the_document_that_the_newest_snapshot_has_there(mill):
    mill.write("a.jsonl", ["one", "two"])
    mill.run()
    mill.write("a.jsonl", ["Zxyler", "one", "two"])
    mill.run()
    block(mill, "a.jsonl:0")
    mill.purge()
    assert mill.texts() == ["one", "two"]


def test_a_run_that_fails_a_gate_adds_nothing_to_the_ledger(mill):
    mill.write("a.jsonl", formats.lines([*records("a"), {"id": "long", "text": "Ωμέγα " * 500}]))
    mill.run()
    block(mill, "long")
    with pytest.raises(GateError):
        mill.run(gates__max_drift=0.01)
    assert mill.run(corpus__blocklist=None).status == "unchanged"


@pytest.mark.slow
def test_a_purge_that_is_killed_at_any_write_never_lets_a_later_run_undo_what_it_published(mill):
    mill.write("a.jsonl", formats.lines([MIRROR, *records("a")]))
    mill.run()
    mill.write("b.jsonl", formats.lines([SECRET]))  # Its text is learned while it runs, so it takes two rounds.
    block(mill, SECRET["id"])
    start = shutil.copytree(mill.out, mill.folder / "start")
    for number in count():
        shutil.rmtree(mill.out)
        shutil.copytree(start, mill.out)
        if not crash_at(number, mill.purge):
            break
        if "mirror" not in ids_of(mill):
            mill.run(corpus__blocklist=None)
            assert ids_of(mill) == ["a0", "a1", "a2"]
        mill.purge()
        assert ids_of(mill) == ["a0", "a1", "a2"]
        assert not has_secret(mill)
    assert number > 30


def test_another_id_field_is_refused(purged):
    with pytest.raises(RefusedError, match="known by their field 'id'"):
        purged.run(corpus__id_field="url", output__rebuild=True)
    assert "corpus.id_field=url" in purged.plan(corpus__id_field="url", output__rebuild=True).refused


def test_a_damaged_ledger_stops_a_run_and_a_lost_one_is_recovered_from_the_receipts(purged):
    path = purged.out / "purged.json"
    path.write_bytes(path.read_bytes().replace(b'"purged"', b'"blocked"'))
    with pytest.raises(DamagedError, match="purged.json"):
        purged.run()
    path.unlink()
    purged.run()
    assert ids_of(purged) == ["a0", "a1", "a2"]


def test_no_vocabulary_is_learned_from_a_document_in_the_ledger(mill):
    mill.write("a.jsonl", formats.lines([{"id": "a", "text": "Zxyler " * 999}, *records("b", 200)]))
    mill.keys |= {"tokenizer__path": None, "tokenizer__preset": "byte-bpe", "train__vocab_size": 270}
    block(mill, "a")
    mill.run()
    mill.run(corpus__blocklist=None, train__seed=1, output__rebuild=True)
    assert "xyl" not in (mill.out / "tokenizer/tokenizer.json").read_text()


def test_what_holds_the_document_under_an_earlier_id_goes_too(mill):
    mill.write("a.jsonl", formats.lines([SECRET | {"id": "earlier"}, *records("a")]))
    mill.run()
    mill.pack(pack__dir=mill.folder / "p")
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.run()
    block(mill, SECRET["id"])
    with pytest.raises(DamagedError, match="p: it was made from snapshot 1"):
        mill.purge()
    assert not has_secret(mill)
    assert not mill.verify(pack__dir=mill.folder / "p").ok
    mill.pack(pack__dir=mill.folder / "p")
    assert mill.purge().kept == [3]


def test_a_pack_that_was_renamed_is_named_as_not_checked(mill):
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.run()
    written, renamed = mill.folder / "packed.new", mill.folder / "packed"
    mill.pack(pack__dir=written)
    written.rename(renamed)
    block(mill, SECRET["id"])
    assert mill.purge(purge__dry_run=True).not_checked == [str(written)]
    done = mill.cli("purge")
    assert done.returncode == 0
    assert f"Not checked, since no pack, export or selection is there any more: {written}" in done.stdout
    with pytest.raises(DamagedError, match=r"(?s)packed: it was made from snapshot 1.*Not checked.*packed\.new"):
        mill.purge(pack__dir=renamed)
    # The output has learned the new place.
    with pytest.raises(DamagedError, match="packed: it was made from snapshot 1"):
        mill.purge()
    shutil.rmtree(renamed)
    renamed.mkdir()
    assert mill.purge().not_checked == [str(renamed), str(written)]
