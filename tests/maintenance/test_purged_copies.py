"""A purged document is known by its content too: under another id, in another place, and when it comes again."""

import pytest

from pipeline.errors import DamagedError, RefusedError
from tests.support import formats
from tests.support.mill import contents
from tests.support.takedowns import SECRET, block, ids_of, records


def test_a_copy_under_another_id_must_be_listed_too(mill):
    mill.write("b.jsonl", formats.lines([SECRET, *records("b")]))
    mill.run()
    mill.write("d.jsonl", formats.lines([{"id": "mirror", "text": SECRET["text"]}, {"text": SECRET["text"]}]))
    block(mill, SECRET["id"])
    for _ in range(2):
        with pytest.raises(RefusedError, match=r"d.jsonl:0 \(mirror\), d.jsonl:1\."):
            mill.purge()
    block(mill, SECRET["id"], "mirror")
    assert mill.purge(purge__dry_run=True).copies
    block(mill, SECRET["id"], "mirror", "d.jsonl:1")
    assert mill.purge().matched == 3
    assert b"Zxyler" not in b"".join(contents(mill.out).values())


def test_a_copy_is_found_although_no_snapshot_ever_held_the_listed_document(mill):
    mill.write("a.jsonl", formats.lines([SECRET, {"id": "mirror", "text": SECRET["text"]}]))
    block(mill, SECRET["id"])
    mill.run()
    with pytest.raises(RefusedError, match=r"a.jsonl:1 \(mirror\)"):
        mill.purge()


def test_a_document_that_is_listed_by_its_row_does_not_come_back_by_moving(mill):
    mill.write("a.jsonl", ["one", "Zxyler", "three"])
    mill.run()
    block(mill, "a.jsonl:1")
    mill.purge()
    mill.write("a.jsonl", ["one", "Zxyler", "three", "four"])
    assert mill.run().documents == 3
    mill.write("a.jsonl", ["zero", "one", "Zxyler", "three"])
    for keys in ({}, {"output__rebuild": True, "encode__bos": True}):
        with pytest.raises(RefusedError, match=r"would come back as a\.jsonl:2"):
            mill.run(**keys)
    assert b"Zxyler" not in b"".join(contents(mill.out).values())
    block(mill, "a.jsonl:2")
    mill.run(corpus__restore_purged=True)
    assert mill.texts() == ["zero", "one", "three"]


@pytest.mark.parametrize("is_in_corpus", [True, False])
def test_a_copy_that_arrives_later_must_be_listed_too(mill, is_in_corpus):
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.run()
    mill.write("a.jsonl", formats.lines([SECRET] * is_in_corpus + records("a")))
    block(mill, SECRET["id"])
    mill.purge()
    mill.write("b.jsonl", formats.lines([SECRET | {"id": "mirror"}]))
    with pytest.raises(RefusedError, match=r"purged document: b.jsonl:0 \(mirror\)"):
        mill.run()
    assert b"Zxyler" not in b"".join(contents(mill.out).values())
    mill.run(purge__keep_copies=True)
    assert "mirror" in ids_of(mill)


def test_what_holds_the_document_under_an_earlier_id_goes_too(mill):
    mill.write("a.jsonl", formats.lines([SECRET | {"id": "earlier"}, *records("a")]))
    mill.run()
    mill.pack(pack__dir=mill.folder / "p")
    mill.write("a.jsonl", formats.lines([SECRET, *records("a")]))
    mill.run()
    block(mill, SECRET["id"])
    with pytest.raises(DamagedError, match="p: it was made from snapshot 1"):
        mill.purge()
    assert b"Zxyler" not in b"".join(contents(mill.out).values())
    assert not mill.verify(pack__dir=mill.folder / "p").ok
    mill.pack(pack__dir=mill.folder / "p")
    assert mill.purge().kept == [3]
