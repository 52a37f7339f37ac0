"""What the first release stored. The fixtures were written by it, and must never be written again."""

import json
import shutil

import datasets
import pytest

from tests.support.mill import Mill, contents
from tests.support.needs import ROOT


@pytest.fixture
def released(tmp_path):
    """A trained vocabulary and split files, with a pack and an export of them."""
    mill = Mill(tmp_path, None)
    shutil.copytree(ROOT / "tests/fixtures/format-1-derived", tmp_path, dirs_exist_ok=True)
    (tmp_path / "output").rename(mill.out)
    mill.keys |= {"tokenizer__preset": "chat-roles", "train__vocab_size": 320, "corpus__split_mb": 0.0008}
    mill.keys |= {"pack__dir": tmp_path / "pack", "export__dir": tmp_path / "export"}
    mill.keys |= {"pack__length": 64, "pack__validation_fraction": 0.2, "pack__split_seed": 3}
    return mill


def test_the_output_verifies_and_is_reused_whole(released):
    assert released.verify().ok
    result = released.run()
    assert (result.made, result.reused) == (0, 7)
    released.write("later.jsonl", ["added later"])
    assert released.run().made == 1
    assert released.result() == released.from_scratch(
        tokenizer__path=released.out / "tokenizer", train__vocab_size=None
    )


def test_its_pack_and_export_are_up_to_date_and_are_what_is_made_today(released):
    before = contents(released.folder / "pack")
    assert released.pack().up_to_date and released.export().up_to_date
    assert before.items() <= contents(released.folder / "pack").items()
    figures = released.pack(pack__dir=released.folder / "again").figures
    for name, split in json.loads(before["tokenmill.json"])["figures"]["splits"].items():
        assert split.items() <= figures["splits"][name].items()
        old, new = (datasets.load_from_disk(released.folder / pack)[name].to_list() for pack in ("pack", "again"))
        assert old == new
    released.export(export__dir=released.folder / "anew")
    for name in ("corpus.bin", "corpus.idx"):
        assert (released.folder / "anew" / name).read_bytes() == (released.folder / "export" / name).read_bytes()


def test_its_pack_is_replaced_with_nothing_left_over(released, caplog):
    assert not released.pack(pack__length=32).up_to_date
    assert "move into train" not in caplog.text
    released.pack(pack__validation_fraction=0)
    assert "move into train" in caplog.text
    assert list(datasets.load_from_disk(released.folder / "pack")) == ["train"]
    assert not (released.folder / "pack/validation").exists()
