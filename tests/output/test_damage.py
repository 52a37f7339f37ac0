"""Whatever happens to a stored file, a command gives the right rows or a clear refusal."""

import json
import re
import shutil

import datasets
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.errors import DamagedError, GateError, RefusedError, TokenmillError
from tests.support import tiny
from tests.support.mill import Mill, contents, read_table
from tests.support.needs import ROOT


def replace_one(pattern, change):
    def damage(data, place):
        found = list(re.finditer(pattern, data))
        match = found[place % len(found)] if found else None
        return data[: match.start()] + change(match[0]) + data[match.end() :] if match else data[:-2]

    return damage


DAMAGES = {
    "cut": lambda data, place: data[: place % max(1, len(data) - 2)],
    "emptied": lambda data, place: b"",
    "deleted": lambda data, place: None,
    "zeroed": lambda data, place: bytes(len(data)),
    "digit": replace_one(rb"\d", lambda digit: b"%d" % ((int(digit) + 1) % 10)),
    "key": replace_one(rb'\w(?=": ?)', lambda letter: b"Q"),
}


@pytest.fixture(scope="module", params=["present", "released"])
def sound(request, new_mill, tmp_path_factory):
    """An output with two snapshots and a reject, as we write it and as the first release did."""
    fixture = ROOT / "tests/fixtures/format-1"
    mill = Mill(tmp_path_factory.mktemp("sound"), fixture / "tokenizer")
    mill.keys |= {"corpus__max_bad_fraction": 0.5, "workers": 1, "pack__pad": True, "pack__length": 16}
    shutil.copytree(fixture / "corpus", mill.corpus, dirs_exist_ok=True)
    if request.param == "released":
        shutil.copytree(fixture / "output", mill.out)
    else:
        mill.run(corpus__include=[min(path.name for path in mill.corpus.iterdir())])
        mill.run()
    mill.pack(pack__dir=mill.folder / "pack")
    return mill, request.param


def attempt(action):
    try:
        return action()
    except TokenmillError as error:
        assert error.remedy
        return None


@settings(max_examples=50)
@given(file=st.integers(0, 10_000), kind=st.sampled_from([*DAMAGES, "digit", "key"]), place=st.integers(0, 100_000))
@example(file="tokenmill.json", kind="key", place=0)
@example(file="tokenmill.json", kind="deleted", place=0)
@example(file="state.json", kind="key", place=4)
@example(file="manifest.json", kind="deleted", place=0)
@example(file="report.html", kind="cut", place=900)
@example(file="snapshots/000002/report.html", kind="emptied", place=0)
@example(file="snapshots/000002/stats.json", kind="key", place=5)
@example(file="snapshots/000002/sources.parquet", kind="zeroed", place=0)
@pytest.mark.slow
def test_any_damage_to_any_file(sound, tmp_path_factory, file, kind, place):
    original, age = sound
    mill = Mill(tmp_path_factory.mktemp("damaged"), None)
    mill.keys = original.keys | {"output__dir": shutil.copytree(original.out, mill.out)}
    rows, names = original.rows(), sorted(contents(mill.out))
    name = file if isinstance(file, str) else names[file % len(names)]
    before = (mill.out / name).read_bytes()
    after = DAMAGES[kind](before, place)
    (mill.out / name).unlink() if after is None else (mill.out / name).write_bytes(after)

    loaded = attempt(lambda: pipeline.load(mill.out)) if not name.endswith(".arrow") else None
    assert loaded is None or loaded.to_list() == rows
    assert attempt(mill.statistics) in (None, original.json("stats"))
    if attempt(lambda: mill.pack(pack__dir=mill.folder / "pack")):
        assert read_table(mill.folder / "pack/train") == read_table(original.folder / "pack/train")
    (mill.out / name).unlink(missing_ok=True) if after is None else (mill.out / name).write_bytes(after)
    verdict = attempt(mill.verify)
    is_needed = not name.startswith((".tokenmill", "snapshots/000001")) and after != before
    # An unsealed file has digits that nothing else repeats, such as a time. None of them decides a row.
    if is_needed and (age == "present" or kind not in ("digit", "key")):
        assert not (verdict and verdict.ok)
    attempt(lambda: mill.gc(gc__keep=1))
    assert all(
        (mill.out / part["path"]).exists() for part in original.json("manifest")["parts"] if part["path"] != name
    )
    if (name, kind) != ("tokenmill.json", "digit"):  # that is a later format
        attempt(mill.run) or mill.run(output__rebuild=True)
        assert mill.rows() == rows
        assert mill.verify().ok
        assert mill.json("stats")["records"] == original.json("stats")["records"]


@pytest.fixture
def copy(sound, mill):
    original, _ = sound
    shutil.copytree(original.out, mill.out)
    shutil.copytree(original.corpus, mill.corpus, dirs_exist_ok=True)
    mill.keys = original.keys | {"output__dir": mill.out, "corpus__path": mill.corpus}
    return mill


def edit(path, pattern, replacement):
    data, count = re.subn(pattern, replacement, path.read_bytes(), count=1)
    assert count
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb'"documents":\d', b'"documents":7'),
        (rb'"text_bytes":', b'"text_bytes":1'),
        (rb'"inserted":\{"', b'"inserted":{"9999'),
    ],
)
@pytest.mark.parametrize("verified", [True, False])
def test_a_changed_figure_in_a_receipt_reaches_no_snapshot(copy, pattern, replacement, verified):
    edit(copy.out / f"parts/{copy.json('manifest')['units'][0]}.json", pattern, replacement)
    if verified and "seal" in copy.json("manifest"):  # the figures of a receipt without one are never used
        assert not copy.verify().ok
    copy.write("new.jsonl", ["more"])
    copy.run()
    assert copy.result() == copy.from_scratch()


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb'("units": \[\s+").', rb"\1x"),
        (rb'("path": "parts/).', rb"\1x"),
        (rb'"eos": 1', b'"eos": 2'),
        (b"corpus.quoted", b"corpus.qouted"),
    ],
)
def test_nothing_is_done_on_the_word_of_a_changed_manifest(copy, pattern, replacement):
    edit(copy.out / "snapshots/000002/manifest.json", pattern, replacement)
    before = contents(copy.out / "parts")
    for command in (copy.statistics, copy.run, lambda: copy.gc(gc__keep=1)):
        with pytest.raises(DamagedError, match="output.rebuild=true"):
            command()
    assert not copy.verify().ok
    assert contents(copy.out / "parts") == before
    is_sealed = "seal" in copy.json("manifest")
    assert (copy.run(output__rebuild=True).made == 0) == is_sealed
    assert copy.gc(gc__keep=1).kept == [3]


def test_a_state_of_the_wrong_shape_is_mended_by_a_rebuild(copy):
    (copy.out / "state.json").write_text(json.dumps(copy.json("state") | {"snapshots": 2}))
    assert not copy.verify().ok
    assert copy.run(output__rebuild=True).snapshot == 3


@pytest.mark.parametrize(
    ("name", "shown"), [("tokens.parquet", "max_drift=0.1 failed"), ("sources.parquet", "cannot compare")]
)
def test_the_drift_gate_does_not_pass_for_want_of_figures(copy, name, shown):
    (copy.out / "snapshots/000002" / name).unlink()
    copy.write("new.jsonl", [f"{number}" + "\t" * 500 for number in range(10)])
    with pytest.raises(GateError, match=shown):
        copy.run(gates__max_drift=0.1)
    assert copy.json("state")["snapshots"] == [1, 2]


def test_a_damaged_pinned_snapshot_keeps_all_parts_until_it_is_unpinned(mill, caplog):
    for text in ("first", "second", "third"):
        mill.write("a.jsonl", [text])
        mill.run()
    mill.pin(snapshot=1)
    (mill.out / "snapshots/000001/manifest.json").write_text("{")
    assert mill.gc(gc__keep=1).dropped == [2]
    assert len(mill.receipts()) == 3
    assert "tokenmill unpin snapshot=1" in caplog.text
    mill.unpin(snapshot=1)
    assert mill.gc(gc__keep=1).kept == [3]
    assert len(mill.receipts()) == 1


def test_a_damaged_vocabulary_is_never_used(mill):
    mill.write("a.jsonl", [f"word{n} other{n * 7} text" for n in range(300)])
    mill.keys |= {"tokenizer__path": None, "tokenizer__preset": "byte-bpe", "train__vocab_size": 290}
    mill.run()
    (stored,) = mill.out.glob("vocabularies/*")
    edit(stored, rb'"a":\d+', b'"a":7')
    assert mill.run().status == "unchanged"
    (mill.out / "snapshots/000001/tokenizer/tokenizer.json").unlink()
    with pytest.raises(DamagedError, match="trained vocabulary"):
        mill.run()
    assert mill.run(output__rebuild=True).made == 0


def test_gc_deletes_the_caches_of_map_with_the_rows_that_they_hold(mill):
    mill.write("a.jsonl", ["secret"])
    mill.write("b.jsonl", ["other"])
    mill.run()
    datasets.load_from_disk(mill.out).map(lambda row: {"twice": row["length"] * 2})
    (cache,) = mill.out.glob("parts/cache-*.arrow")
    assert mill.gc().files == []
    (mill.corpus / "a.jsonl").unlink()
    mill.run()
    assert f"parts/{cache.name}" in mill.gc(gc__keep=1).files
    assert not cache.exists()


def test_plan_says_when_only_the_tokenizers_settings_would_be_published(mill):
    mill.write("a.jsonl", ["text"])
    mill.run()
    assert not mill.plan().publishes
    files = tiny.files()
    files["tokenizer_config.json"]["pad_token"] = "<|unused0|>"
    plan = mill.plan(tokenizer__path=tiny.save(mill.folder / "changed", files))
    assert (plan.publishes, plan.units_to_do, "tokenizer's settings" in plan.reason) == (True, 0, True)


def test_a_pack_given_as_an_output_names_its_output(mill):
    mill.write("a.jsonl", ["text"])
    mill.run()
    mill.pack(pack__dir=mill.folder / "pack")
    for command in (mill.run, mill.statistics):
        with pytest.raises(RefusedError, match=f"(?s)tokenmill pack.*output.dir={mill.out}"):
            command(output__dir=mill.folder / "pack")
