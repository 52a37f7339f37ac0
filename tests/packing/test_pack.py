"""The tokens out are exactly the tokens in."""

import itertools
import json
import random
from collections import Counter
from unittest import mock

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import ConfigError, DamagedError, RefusedError
from pipeline.packing import dataset
from tests.support import tiny
from tests.support.crashes import crash_at
from tests.support.mill import contents, read_table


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


def pieces(row):
    ends = list(itertools.accumulate(row["seq_lengths"]))
    return [tuple(row["input_ids"][end - length : end]) for end, length in zip(ends, row["seq_lengths"], strict=True)]


def joined(rows):
    """The documents of rows that were joined and cut: each ends with EOS."""
    found, current = [], ()
    for piece in itertools.chain(*map(pieces, rows)):
        assert piece and tiny.EOS not in piece[:-1]
        current += piece
        if piece[-1] == tiny.EOS:
            found, current = [*found, current], ()
    assert not current
    return found


@settings(max_examples=80)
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
    with mock.patch.object(dataset, "WINDOW_TOKENS", window):
        figures = source.pack(pack__dir=folder, **{f"pack__{key}": value for key, value in keys.items()}).figures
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
    mill.pack(pack__dir=folder, **{f"pack__{key}": value for key, value in keys.items()})
    return {name: split.to_list() for name, split in datasets.load_from_disk(folder).items()}


def test_the_shuffle_follows_the_seed_alone_and_crosses_the_corpus(source, tmp_path):
    first = packed(source, tmp_path / "a", length=64)
    with mock.patch.object(dataset, "WINDOW_TOKENS", 2000):
        assert packed(source, tmp_path / "b", length=64) == first != packed(source, tmp_path / "c", length=64, seed=1)
    origin = {tuple(row["input_ids"]): row["source"] for row in source.rows()}
    assert len({origin[document] for document in joined(first["train"])[:50]}) >= 10


def test_a_refresh_moves_no_document_between_splits(mill):
    mill.write("b.jsonl", documents(300) * 2)
    mill.run()
    before = {
        name: set(joined(rows)) for name, rows in packed(mill, mill.folder / "p", validation_fraction=0.2).items()
    }
    assert 35 < len(before["validation"]) < 85 and not before["train"] & before["validation"]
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

    def test_it_is_whole_or_absent_after_a_crash(self, source, tmp_path, command):
        def derive():
            return getattr(source, command)(**{f"{command}__dir": tmp_path / "target"})

        found = []
        while crash_at(len(found), derive):
            found.append(contents(tmp_path / "target"))
        assert derive().up_to_date and found
        assert all(state in ({}, contents(tmp_path / "target")) for state in found)

    def test_a_damaged_part_is_not_passed_on(self, mill, command):
        mill.write("a.jsonl", ["aaaa"])
        mill.run()
        (part,) = mill.out.glob("parts/*.arrow")
        part.write_bytes(part.read_bytes().replace(b"g\0g\0", b"g\0h\0"))
        with pytest.raises(DamagedError):
            getattr(mill, command)(**{f"{command}__dir": mill.folder / "target"})
        assert not (mill.folder / "target").exists()


@pytest.mark.parametrize(
    "keys", [{"length": 0}, {"validation_fraction": 1.0}, {"validation_fraction": float("nan")}, {"strategy": "best"}]
)
def test_nonsense_is_refused(source, tmp_path, keys):
    with pytest.raises(ConfigError, match=f"pack.{next(iter(keys))}="):
        packed(source, tmp_path, **keys)
