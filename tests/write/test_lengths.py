"""Rows with one document each: the `labels` layout, how `pack.length` binds, and the settings that `pack` prints."""

from itertools import chain

import datasets
import msgspec
import pytest

from pipeline import MixSource, MixStage
from pipeline.cli.text_derived import pack_lines
from pipeline.errors import ConfigError, RefusedError
from pipeline.write.layouts import unpack
from tests.support.mill import read_table
from tests.support.talks import TEMPLATE, talk, write

pytestmark = pytest.mark.long

ONE_A_ROW = [{"pack__layout": "labels"}, {"pack__strategy": "none"}]


@pytest.fixture(scope="module")
def text(new_mill):
    """Three texts, of 11, 2,048 and 5,001 tokens."""
    mill = new_mill()
    mill.write("a.jsonl", ["#" * 10, "%" * 2047, "&" * 5000])
    mill.run()
    assert [row["length"] for row in mill.rows()] == [11, 2048, 5001]
    return mill


@pytest.fixture(scope="module")
def chat(new_mill):
    """A short conversation, and one whose second answer exceeds the default length."""
    mill = new_mill()
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    write(mill, talk("Q", "A"), talk("R", "B", "S", "&" * 3000))
    mill.run(chat__template=mill.folder / "t.jinja", corpus__messages_field="messages")
    return mill


@pytest.fixture(scope="module")
def pairs(new_mill):
    mill = new_mill()
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    write(mill, *({"prompt": "Q", "chosen": "#" * 40, "rejected": "&" * size} for size in (40, 3000)))
    fields = {"corpus__text_field": "prompt", "corpus__chosen_field": "chosen", "corpus__rejected_field": "rejected"}
    mill.run(chat__template=mill.folder / "t.jinja", **fields)
    return mill


def packed(mill, folder, **keys):
    """Return the rows of `train`, its figures, and the printed text."""
    result = mill.pack(pack__dir=folder, pack__shuffle=False, workers=1, **keys)
    return read_table(folder / "train").to_pylist(), result.figures["splits"]["train"], "\n".join(pack_lines(result))


def lengths(rows):
    return [len(row["input_ids"]) for row in rows]


def test_the_labels_layout_cuts_text_at_the_default_length(text, tmp_path):
    rows, figures, printed = packed(text, tmp_path, pack__layout="labels")
    assert lengths(rows) == [11, 2048, 2048, 2048, 905]
    assert list(chain(*(row["input_ids"] for row in rows))) == list(chain(*(row["input_ids"] for row in text.rows())))
    for row in rows:
        ids = row["input_ids"]
        assert row == {"input_ids": ids, "labels": ids, "attention_mask": [1] * len(ids)}
    assert (figures["cuts"], figures["dropped"]) == (2, 0)
    assert ": strategy none, length 2048." in printed
    (piece,) = text.show(pack__dir=tmp_path, show__index=4).documents
    assert (piece.row, piece.start) == (2, 4096)


def test_without_a_length_rows_stay_whole_and_the_longest_is_printed(text, tmp_path):
    rows, figures, printed = packed(text, tmp_path, pack__strategy="none")
    assert lengths(rows) == [11, 2048, 5001]
    assert (figures["longest"], figures["long_rows"]) == (5001, 1)
    assert "length 2048" not in printed
    assert "The longest row of train has 5,001 tokens. Rows of over 2,048 tokens: 1." in printed
    # The default of the other strategies binds too, once it is given.
    rows, _, printed = packed(text, tmp_path, pack__strategy="none", pack__length=2048)
    assert lengths(rows) == [11, 2048, 2048, 2048, 905]
    assert "longest" not in printed


def test_rearranged_pieces_fit_the_length(text, tmp_path):
    fim = {"pack__fim_rate": 1, "pack__fim_tokens": ["<s>", "<pad>", "<|user|>"]}
    rows, figures, _ = packed(text, tmp_path, pack__layout="labels", pack__length=500, **fim)
    assert figures["fim"] > 10
    assert max(lengths(rows)) <= 500


@pytest.mark.parametrize("keys", [{"pack__layout": "labels"}, {"pack__strategy": "none", "pack__length": 2048}])
def test_conversations_follow_too_long(chat, tmp_path, keys):
    short, long = (row["input_ids"] for row in chat.rows())
    with pytest.raises(RefusedError, match=f"With pack.length={len(long)} all fit"):
        packed(chat, tmp_path, **keys)
    rows, figures, _ = packed(chat, tmp_path, **keys, pack__too_long="drop")
    assert [row["input_ids"] for row in rows] == [short]
    assert (figures["too_long"], figures["dropped"]) == (1, len(long))
    assert [row["row"] for row in chat.removed(**keys, pack__too_long="drop")] == [1]
    rows, _, _ = packed(chat, tmp_path, **keys, pack__too_long="turns")
    assert [row["input_ids"] for row in rows] == [short, long[: len(short)]]


@pytest.mark.parametrize("layout", ["trl", "reward", "labels"])
def test_a_pair_fits_if_its_longer_side_does(pairs, tmp_path, layout):
    short, long = (len(row["prompt_ids"]) + len(row["rejected_ids"]) for row in pairs.rows())
    with pytest.raises(RefusedError, match=f"With pack.length={long} all fit. Or set pack.too_long=drop"):
        packed(pairs, tmp_path, pack__layout=layout, pack__length=long - 1)
    rows, figures, _ = packed(pairs, tmp_path, pack__layout=layout, pack__length=short, pack__too_long="drop")
    assert len(rows) == 1
    assert (figures["longest"], figures["cuts"], figures["too_long"]) == (short, 0, 1)


def test_pairs_have_the_columns_that_llama_factory_looks_up(pairs, tmp_path):
    _, _, printed = packed(pairs, tmp_path, pack__layout="labels", pack__too_long="drop")
    (row,) = datasets.load_from_disk(tmp_path)["train"]
    assert [row["images"], row["videos"], row["audios"]] == [None] * 3
    assert "stage: dpo" in printed
    assert "axolotl" not in printed
    assert pairs.verify(pack__dir=tmp_path).ok


@pytest.mark.parametrize("strategy", ["concat", "best_fit"])
def test_the_labels_layout_refuses_to_join_documents(text, tmp_path, strategy):
    with pytest.raises(ConfigError, match="one document in a row"):
        packed(text, tmp_path, pack__layout="labels", pack__strategy=strategy)


def test_a_joined_labels_row_of_an_earlier_release_can_be_shown():
    row = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 2, 0]}
    assert unpack(row)[:3] == ([5, 6, 7, 0], [2, 1], [0, 1, 1, 0])


@pytest.mark.parametrize("keys", ONE_A_ROW)
def test_a_stages_length_binds_too(text, chat, tmp_path, keys):
    def mix(mill):
        stages = {"short": MixStage(tokens=7060, weights={"a": 1}, length=1000)}
        return {"mix__sources": {"a": MixSource(dir=str(mill.out))}, "mix__stages": stages}

    text.pack(pack__dir=tmp_path / "a", **mix(text), **keys)
    assert max(lengths(read_table(tmp_path / "a/train_short").to_pylist())) == 1000
    with pytest.raises(ConfigError, match="would cut conversations"):
        chat.pack(pack__dir=tmp_path / "b", **mix(chat), **keys)


def test_the_trainers_settings_name_the_snapshot(text, tmp_path):
    snapshot = f"{tmp_path}/snapshots/000001"
    for _ in ("written", "up to date"):
        printed = text.cli("pack", pack__dir=tmp_path, pack__layout="labels", pack__length=512).stdout
        assert f'tokenized_path: "{snapshot}"' in printed
        assert f'datasets: [{{path: "{snapshot}", split: train}}]' in printed
        assert "sequence_len: 512" in printed
    _, _, printed = packed(text, tmp_path)
    assert f'processing_class=AutoTokenizer.from_pretrained("{tmp_path}/snapshots/000002/tokenizer")' in printed
    assert "SFTConfig(max_length=None)" in printed
    assert "data_collator=collate" in packed(text, tmp_path, pack__pad=True)[2]


def test_the_settings_for_a_bucket_name_a_local_copy(text, tmp_path):
    result = text.pack(pack__dir=tmp_path, pack__layout="labels")
    in_bucket = msgspec.structs.replace(result, dir="s3://bucket/p", path="s3://bucket/p/snapshots/000001")
    assert '    tokenized_path: "PACK/snapshots/000001"' in pack_lines(in_bucket)


def test_the_validation_splits_of_a_mix_are_for_evaluation_only(mill):
    sources = {}
    for name in ("web", "code"):
        mill.write(f"{name}.jsonl", [f"{name} {number}" for number in range(20)])
        sources[name] = MixSource(dir=str(mill.out), include=[f"{name}.jsonl"])
    mill.run()
    keys = {"mix__sources": sources, "select__validation_fraction": 0.4}
    _, _, printed = packed(mill, mill.folder / "p", **keys)
    assert "For validation" not in printed
    assert '[name] for name in ["validation_web", "validation_code"]},' in printed
    _, _, printed = packed(mill, mill.folder / "p", **keys, pack__layout="labels")
    assert "For validation" not in printed
    assert printed.count("split: validation_") == 2
