"""What a folder has held out is never trained on, whatever changes around it."""

import contextlib
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline import MixSource
from pipeline.errors import DamagedError, RefusedError
from pipeline.output.output import Output
from tests.support import formats, texts
from tests.support.crashes import crash_at
from tests.support.mill import read_table
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

WORDS = texts.prose()


def page(number):
    return f"{number}: " + " ".join(random.Random(number).choices(WORDS, k=70))


def write(mill, name, numbers, ending="", id=str):
    mill.write(name, formats.lines({"id": id and id(n), "text": page(n) + ending} for n in numbers))


def splits(mill, **keys):
    """The numbers of the pages in train, and of those that are held out."""
    if keys != {"read": True}:
        mill.pack(**keys)
    decode = Output(str(mill.out)).snapshot().spec().compiled.decode
    found = {"train": set(), "validation": set()}
    for state in (mill.folder / "p").glob("*/state.json"):
        rows = read_table(state.parent).to_pylist() if state.exists() else []
        found[state.parent.name.partition("_")[0]] |= {int(decode(row["input_ids"]).split(":")[0]) for row in rows}
    return found["train"], found["validation"]


@pytest.fixture
def packed(mill):
    mill.keys |= {"pack__dir": mill.folder / "p", "pack__strategy": "none", "select__validation_fraction": 0.3}
    write(mill, "web/b.jsonl", range(60))
    mill.keys["corpus__path"] = mill.corpus / "web"
    mill.run()
    return mill


def test_an_earlier_near_copy_is_held_out_in_its_place_even_in_a_new_folder(packed):
    _, held = splits(packed, select__dedup="near")
    write(packed, "web/a.jsonl", range(60), " more", id=None)
    packed.run()
    assert held
    assert not held & splits(packed, select__dedup="near")[0]
    shutil.rmtree(packed.folder / "p")
    assert not held & splits(packed, select__dedup="near")[0]


def test_a_removed_near_copy_stays_held_out_when_its_original_is_gone(packed):
    write(packed, "web/c.jsonl", range(60), " more", id=None)
    packed.run()
    _, held = splits(packed, select__dedup="near")
    (packed.corpus / "web/b.jsonl").unlink()
    packed.run()
    assert held
    assert splits(packed, select__dedup="near")[1] == held


def test_sources_with_the_same_ids_and_file_names_keep_their_split(packed):
    write(packed, "other/b.jsonl", range(100, 160), id=lambda number: str(number - 100))
    other = packed.folder / "other"
    packed.run(corpus__path=packed.corpus / "other", output__dir=other)
    packed.keys["mix__sources"] = {"web": MixSource(dir=packed.out), "other": MixSource(dir=other)}
    first = splits(packed)
    assert splits(packed, pack__seed=1) == first
    write(packed, "web/b.jsonl", range(60), "\n")
    packed.run()
    assert not first[1] & splits(packed)[0]


def test_an_edited_file_is_known_by_its_name(mill):
    mill.keys |= {"pack__dir": mill.folder / "p", "pack__strategy": "none", "select__validation_fraction": 0.3}
    found = []
    for ending in ("", "\n"):
        for number in range(30):
            mill.write(f"{number}.txt", page(number) + ending)
        mill.run()
        found.append(splits(mill))
    (_, held), (train, _) = found
    assert held
    assert train
    assert not held & train


def test_a_folder_that_has_lost_its_manifest_still_remembers(packed):
    splits(packed)
    (packed.folder / "p/tokenmill.json").unlink()
    with pytest.raises(RefusedError, match="split_seed was"):
        packed.pack(select__split_seed=1)


def test_an_edited_text_is_known_by_its_id(packed):
    _, held = splits(packed)
    (packed.corpus / "web/b.jsonl").unlink()
    write(packed, "web/renamed.jsonl", range(60), "\n")
    packed.run(corpus__max_removed_fraction=1)
    assert held <= splits(packed)[1]


def test_row_numbers_as_ids_hold_nothing_more_out(packed):
    write(packed, "web/c.jsonl", range(60, 120), id=lambda n: n - 60)
    packed.run()
    first = splits(packed)
    assert splits(packed, pack__seed=1) == first


def test_renamed_sources_keep_their_split(packed):
    for number in range(10):
        write(packed, f"web/{number}.jsonl", [100 + number])
    packed.run()
    _, held = splits(packed, select__split_by="source", select__validation_fraction=0.5)
    write(packed, "more/z.jsonl", [200])
    packed.run(corpus__path=packed.corpus, corpus__max_removed_fraction=1)
    with contextlib.suppress(RefusedError):  # if nothing is left to train on
        packed.pack(select__split_by="source", select__validation_fraction=0.5)
    assert held <= splits(packed, read=True)[1]


def test_exact_copies_share_a_split_whatever_their_ids_and_types(packed):
    write(packed, "web/c.jsonl", range(60), id="copy-{}".format)
    packed.run()
    packed.run(output__dir=packed.folder / "wide", output__dtype="uint32")
    train, held = splits(packed, select__split_by="id")
    assert train
    assert held
    assert not train & held
    shutil.rmtree(packed.folder / "p")
    sources = {"wide": MixSource(dir=packed.folder / "wide")}
    _, alone = splits(packed, mix__sources=sources)
    train, held = splits(packed, mix__sources=sources | {"narrow": MixSource(dir=packed.out)})
    assert alone <= held
    assert not train & held


@pytest.mark.parametrize(
    "keys", [{"select__split_seed": 1}, {"select__validation_fraction": 0.1}, {"select__validation_fraction": 0}]
)
@pytest.mark.parametrize("command", sweep(["pack", "export"], quick=["pack"]))
def test_other_keys_need_consent(packed, keys, command):
    derive = getattr(packed, command)
    packed.keys["export__dir"] = packed.folder / "e"
    derive()
    assert not derive(select__validation_fraction=0.4).up_to_date
    with pytest.raises(RefusedError, match="(?s)move into train.*select.forget_held_out=true"):
        derive(**keys)
    derive(**keys, select__forget_held_out=True)
    derive(**keys)


def test_another_recipe_needs_consent_only_where_documents_cannot_be_known_again(packed):
    write(packed, "web/b.jsonl", range(60), "\r\n", id=None)
    packed.run()
    _, held = splits(packed)
    packed.run(encode__bos=True, output__rebuild=True)
    assert held <= splits(packed)[1]
    packed.run(corpus__newlines="lf", output__rebuild=True)
    with pytest.raises(RefusedError, match="no ids, so they cannot be found again"):
        packed.pack()


def test_nightly_edits_move_no_document_in_this_folder_or_a_new_one(packed):
    first = splits(packed)
    for night in range(3):
        records = ({"id": str(n), "text": page(n) + f"\nNight {night}" * (n % 3 == night)} for n in range(60))
        packed.write("web/b.jsonl", formats.lines(records))
        packed.run()
        assert splits(packed) == first
    shutil.rmtree(packed.folder / "p")
    assert splits(packed) == first
    packed.run(encode__bos=True, output__rebuild=True)
    shutil.rmtree(packed.folder / "p")
    assert splits(packed) == first


def test_a_document_is_drawn_by_its_id_if_it_has_one_and_else_by_its_tokens(packed):
    _, by_id = splits(packed, select__split_by="id")
    shutil.rmtree(packed.folder / "p")
    _, by_tokens = splits(packed, select__split_by="ids")
    shutil.rmtree(packed.folder / "p")
    write(packed, "web/b.jsonl", range(60), id=lambda n: (str(n), None, "")[n % 3])
    packed.run()
    assert by_id != by_tokens
    assert splits(packed)[1] == {n for n in range(60) if n in (by_tokens if n % 3 else by_id)}


@pytest.mark.parametrize("dedup", ["off", "exact"])
def test_copies_with_other_ids_share_a_split_in_a_new_folder(packed, dedup):
    _, alone = splits(packed)
    shutil.rmtree(packed.folder / "p")
    write(packed, "web/a.jsonl", range(60), id="copy-{}".format)
    packed.run()
    train, held = splits(packed, select__dedup=dedup)
    assert train
    assert alone <= held
    assert not train & held


def test_a_folder_that_drew_by_tokens_keeps_those_documents_and_then_stops_growing(packed, caplog):
    _, old = splits(packed, select__split_by="ids")
    _, both = splits(packed)
    assert old < both
    assert "To draw as before, set select.split_by=ids" in caplog.text
    caplog.clear()
    write(packed, "web/b.jsonl", range(60), "\nedited")
    packed.run()
    assert splits(packed)[1] == both
    assert "select.split_by" not in caplog.text


def test_a_split_far_from_the_request_is_named(packed, caplog):
    packed.select(select__split_by="source", select__validation_fraction=0.05)
    assert "select.validation_fraction=0.05 with select.split_by=source holds out" in caplog.text


STEPS = st.tuples(
    st.sampled_from(["copies", "edit", "more", "pack", "pack", "purge", "gc"]), st.none() | st.integers(0, 40)
)


@pytest.mark.slow
@settings(max_examples=6)
@given(st.lists(STEPS, min_size=4, max_size=8))
def test_no_history_trains_on_what_was_held_out_or_purged(new_mill, steps):
    mill = new_mill()
    blocklist = mill.folder / "blocked.txt"
    blocklist.touch()
    mill.keys |= {"pack__dir": mill.folder / "p", "pack__strategy": "none", "select__validation_fraction": 0.3}
    mill.keys |= {"select__dedup": "near", "corpus__blocklist": blocklist, "workers": 1}
    write(mill, "m.jsonl", range(20))
    mill.run()
    train, held = splits(mill)
    purged = set()

    def purge():
        with contextlib.suppress(DamagedError):
            mill.purge()
        mill.pack()
        mill.purge()

    for number, (step, kill_at) in enumerate(steps, 1):
        if step == "copies":
            write(mill, f"a{number}.jsonl", range(number, 20, 3), " more" * number)
        elif step == "edit":
            write(mill, "m.jsonl", range(20), "\n" * number)
        elif step == "more":
            write(mill, f"z{number}.jsonl", range(20 * number, 20 * number + 10))
        elif step == "purge" and len(train) > 2:
            blocklist.write_text(f"{blocklist.read_text()}{min(train)}\n")
        action = {"pack": lambda: (mill.run(), mill.pack()), "purge": purge, "gc": lambda: mill.gc(gc__keep=1)}
        if step == "purge" and not blocklist.read_text():
            continue
        was_killed = crash_at(10**6 if kill_at is None else kill_at, action.get(step, mill.run))
        if step == "purge" and not was_killed:
            purged = set(map(int, blocklist.read_text().split()))
        assert len(pipeline.load(mill.out))
        assert (mill.folder / "p/dataset_dict.json").exists()
        train, now_held = splits(mill, read=True)
        held |= now_held
        assert train
        assert not train & (held | purged)
