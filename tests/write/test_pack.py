"""The tokens out are exactly the tokens in."""

import itertools
import json
import random
import shutil
from collections import Counter
from unittest import mock

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import ConfigError, DamagedError, RefusedError
from pipeline.execution import exchange
from pipeline.selection import documents as windows
from pipeline.write import rows as row_files
from pipeline.write.rows import _assign
from tests.support import tiny
from tests.support.crashes import crash_at
from tests.support.mill import contents, read_table

pytestmark = pytest.mark.long


def documents(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdfgjk", k=int(rng.lognormvariate(3, 1)) + 1)) for _ in range(count)]


@pytest.fixture(scope="module")
def source(new_mill):
    mill = new_mill()
    for number in range(12):
        mill.write(f"{number:02}.jsonl", [*documents(25, number), "duplicate"])
    mill.run()
    return mill


def in_sections(keys):
    return {f"{'select' if key == 'validation_fraction' else 'pack'}__{key}": value for key, value in keys.items()}


def pieces(row):
    ends = list(itertools.accumulate(row["seq_lengths"]))
    return [tuple(row["input_ids"][end - length : end]) for end, length in zip(ends, row["seq_lengths"], strict=True)]


def joined(rows):
    """The documents of rows that were joined and cut: each ends with EOS."""
    found, current = [], ()
    for piece in itertools.chain(*map(pieces, rows)):
        assert piece
        assert tiny.EOS not in piece[:-1]
        current += piece
        if piece[-1] == tiny.EOS:
            found, current = [*found, current], ()
    assert not current
    return found


@pytest.mark.slow
@settings(max_examples=25)
@given(
    strategy=st.sampled_from(["concat", "best_fit"]),
    length=st.sampled_from([1, 2, 2048]) | st.integers(3, 200),
    fraction=st.sampled_from([0, 0.001, 0.3]),
    shuffle=st.booleans(),
    pad=st.booleans(),
    window=st.sampled_from([3000, 10**7]),
)
def test_no_token_is_lost_or_doubled(source, tmp_path_factory, strategy, length, fraction, shuffle, pad, window):
    folder = tmp_path_factory.mktemp("packed")
    keys = {"strategy": strategy, "length": length, "validation_fraction": fraction, "shuffle": shuffle, "pad": pad}
    with mock.patch.object(windows, "WINDOW", window):
        figures = source.pack(pack__dir=folder, **in_sections(keys)).figures
    splits = {name: read_table(folder / name).to_pylist() for name in figures["splits"]}
    original = [tuple(row["input_ids"]) for row in source.rows()]
    for name, rows in splits.items():
        used, reported = [sum(row["seq_lengths"]) for row in rows], figures["splits"][name]
        assert all(0 < count <= length for count in used)
        for row, count in zip(rows, used, strict=True):
            assert row["input_ids"][count:] == [tiny.PAD] * (length - count) * pad
        assert (reported["rows"], reported["tokens"]) == (len(rows), sum(used))
        assert reported["padding"] == (len(rows) * length - sum(used)) * pad
        assert reported["cuts"] == sum(piece[-1] != tiny.EOS for row in rows for piece in pieces(row))
        assert strategy != "concat" or set(used[:-1]) <= {length}
    if strategy == "concat":
        found = [document for rows in splits.values() for document in joined(rows)]
        assert Counter(found) == Counter(original)
        assert fraction or (found == original) == (not shuffle)
    else:
        expected = [ids[start : start + length] for ids in original for start in range(0, len(ids), length)]
        assert Counter(p for rows in splits.values() for row in rows for p in pieces(row)) == Counter(expected)


def packed(mill, folder, **keys):
    mill.pack(pack__dir=folder, **in_sections(keys))
    return {name: split.to_list() for name, split in datasets.load_from_disk(folder).items()}


def test_the_shuffle_follows_the_seed_alone_and_crosses_the_corpus(source, tmp_path):
    first = packed(source, tmp_path / "a", length=64)
    with mock.patch.object(windows, "WINDOW", 2000):
        assert packed(source, tmp_path / "b", length=64) == first != packed(source, tmp_path / "c", length=64, seed=1)
    origin = {tuple(row["input_ids"]): row["source"] for row in source.rows()}
    assert len({origin[document] for document in joined(first["train"])[:50]}) >= 10


def test_a_refresh_moves_no_document_between_splits(mill):
    mill.write("b.jsonl", documents(300) * 2)
    mill.run()
    before = {
        name: set(joined(rows)) for name, rows in packed(mill, mill.folder / "p", validation_fraction=0.2).items()
    }
    assert 35 < len(before["validation"]) < 85
    assert not before["train"] & before["validation"]
    mill.write("a.jsonl", documents(100, seed=1))
    mill.run()
    after = packed(mill, mill.folder / "p", validation_fraction=0.2, seed=5)
    assert all(before[name] < set(joined(after[name])) for name in before)


def test_a_dropped_last_row_is_counted_and_an_empty_split_opens(source, tmp_path):
    total = source.json("stats")["tokens"]
    splits = packed(source, tmp_path, length=1000, drop_last=True, validation_fraction=1e-9)
    assert ({len(row["input_ids"]) for row in splits["train"]}, splits["validation"]) == ({1000}, [])
    assert (
        json.loads((tmp_path / "tokenmill.json").read_text())["figures"]["splits"]["train"]["dropped"] == total % 1000
    )


def test_a_shuffle_of_several_passes_gives_the_same_rows_and_frees_each_pass(source, tmp_path, caplog):
    caplog.set_level("INFO")
    first = packed(source, tmp_path / "a", length=64, validation_fraction=0.2)
    with mock.patch.object(windows, "WINDOW", 1200), mock.patch.multiple(exchange, FAN_OUT=3, PASS_BYTES=9000):
        source.pack(
            pack__dir=tmp_path / "b", pack__length=64, select__validation_fraction=0.2, task__index=0, task__count=1
        )
        left = {path.parent.name for path in tmp_path.glob("b/.tokenmill/work/**/*.spill")}
        assert packed(source, tmp_path / "b", length=64, validation_fraction=0.2) == first
    assert "shuffling 3" in caplog.text
    assert len({name.removeprefix("indexing-") for name in left}) == 1 < len(left)


def test_a_pack_rolls_over_to_further_files(source, tmp_path):
    first = packed(source, tmp_path / "a", length=64)
    with mock.patch.multiple(row_files, FILE_BYTES=8000, _BATCH_TOKENS=1000):
        assert packed(source, tmp_path / "b", length=64) == first
    assert len(list(tmp_path.glob("a/train/*.arrow"))) == 1 < len(list(tmp_path.glob("b/train/*.arrow")))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_placing_equal_pieces_together_fills_rows_as_placing_them_one_by_one_does(pieces):
    pieces, rooms = sorted(pieces, reverse=True), []
    for piece in pieces:
        best = min((room for room in rooms if room >= piece), default=None)
        rooms.append(20 - piece if best is None else rooms.pop(rooms.index(best)) - piece)
    used = Counter()
    for piece, row in zip(pieces, _assign(*map(list, zip(*Counter(pieces).items(), strict=True)), 20), strict=True):
        used[row] += piece
    assert sorted(20 - count for count in used.values()) == sorted(rooms)


def test_best_fit_fills_its_rows(source, tmp_path):
    figures = source.pack(pack__dir=tmp_path, pack__strategy="best_fit", pack__length=128).figures
    assert figures["splits"]["train"]["fill"] > 0.98


@pytest.mark.parametrize("command", ["pack", "export"])
class TestBothTargets:
    def test_it_records_its_snapshot_and_does_nothing_when_up_to_date(self, mill, command):
        def derive(**keys):
            result = getattr(mill, command)(**{f"{command}__dir": mill.folder / "target"}, **keys)
            assert json.loads((mill.folder / "target/tokenmill.json").read_text())["snapshot"] == result.snapshot
            return result.snapshot, result.up_to_date

        mill.write("a.jsonl", ["one"])
        mill.run()
        assert [derive(), derive()] == [(1, False), (1, True)]
        mill.write("b.jsonl", ["two"])
        mill.run()
        assert [derive(), derive(snapshot=1)] == [(2, False), (1, False)]

    def test_a_folder_with_other_files_is_refused(self, source, tmp_path, command):
        (tmp_path / "mine.txt").write_text("mine")
        with pytest.raises(RefusedError, match="mine.txt"):
            getattr(source, command)(**{f"{command}__dir": tmp_path})
        assert contents(tmp_path) == {"mine.txt": b"mine"}

    @pytest.mark.slow
    def test_a_crash_leaves_the_old_result_or_the_new(self, source, tmp_path, command):
        folder = tmp_path / "result"

        def derive(fraction):
            return getattr(source, command)(**{f"{command}__dir": folder}, select__validation_fraction=fraction)

        def readable():
            if command == "export":
                return {path.name: path.read_bytes() for path in folder.glob("corpus*") if path.exists()}
            splits = json.loads((folder / "dataset_dict.json").read_text())["splits"]
            return {split: read_table(folder / split).to_pylist() for split in splits}

        derive(0)
        old, start = readable(), shutil.copytree(folder, tmp_path / "start")
        derive(0.5)
        new, seen = readable(), []
        for number in itertools.count():
            shutil.rmtree(folder)
            shutil.copytree(start, folder)
            if not crash_at(number, lambda: derive(0.5), steps=["replace"]):
                break
            seen.append([old, new].index(readable()))
            assert source.verify(**{f"{command}__dir": folder}).ok
            derive(0.5)
            assert readable() == new
        assert seen == sorted(seen)
        assert set(seen) == {0, 1}
        assert not [path for path in folder.rglob("*") if path.is_symlink()]

    def test_a_damaged_part_is_not_passed_on(self, mill, command):
        mill.write("a.jsonl", ["aaaa"])
        mill.run()
        (part,) = mill.out.glob("parts/*.arrow")
        part.write_bytes(part.read_bytes().replace(b"g\0g\0", b"g\0h\0"))
        with pytest.raises(DamagedError):
            getattr(mill, command)(**{f"{command}__dir": mill.folder / "target"})
        assert [path.name for path in (mill.folder / "target").iterdir()] == [".tokenmill"]


@pytest.mark.parametrize(
    "keys", [{"length": 0}, {"validation_fraction": 1.0}, {"validation_fraction": float("nan")}, {"strategy": "best"}]
)
def test_nonsense_is_refused(source, tmp_path, keys):
    with pytest.raises(ConfigError, match=f"{next(iter(keys))}="):
        packed(source, tmp_path, **keys)
