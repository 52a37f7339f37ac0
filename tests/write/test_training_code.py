"""What training code reads: Megatron's files, and the manual's recipes."""

import json
import re
import struct
import subprocess

import numpy as np
import pytest

from pipeline import MixSource
from pipeline.cli.text_derived import pack_lines
from pipeline.errors import RefusedError
from tests.support import manual, needs, texts, tiny

pytestmark = pytest.mark.long

# Megatron takes uint16 below 65,500 entries, although up to 65,536 would fit.
DTYPES = [(0, "uint16"), (65_250, "int32"), (70_000, "int32")]


def exported(mill, filler):
    mill.write("a.jsonl", texts.real(3, 500))
    mill.write("b.jsonl", texts.AWKWARD)
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "tokenizer", tiny.files(filler))
    mill.run()
    mill.export(export__dir=mill.folder / "megatron")
    return [row["input_ids"] for row in mill.rows()]


@pytest.mark.parametrize(("filler", "dtype"), DTYPES)
def test_the_files_have_megatrons_layout(mill, filler, dtype):
    rows = exported(mill, filler)
    count, lengths = len(rows), list(map(len, rows))
    starts = [sum(lengths[:number]) * np.dtype(dtype).itemsize for number in range(count)]
    header = (b"MMIDIDX\0\0", 1, {"uint16": 8, "int32": 4}[dtype], count, count + 1)
    index = struct.pack(f"<9sQBQQ{count}i{count}q{count + 1}q", *header, *lengths, *starts, *range(count + 1))
    assert (mill.folder / "megatron/corpus.idx").read_bytes() == index
    assert np.fromfile(mill.folder / "megatron/corpus.bin", dtype).tolist() == [id for row in rows for id in row]


def test_an_export_does_not_replace_one_of_another_name(mill):
    exported(mill, 0)
    with pytest.raises(RefusedError, match="holds the export corpus"):
        mill.export(export__dir=mill.folder / "megatron", export__name="valid")
    assert (mill.folder / "megatron/corpus.bin").exists()


def run_heavy(script, folder):
    return subprocess.check_output([needs.environment("heavy", "test-heavy"), "-c", script], cwd=folder, text=True)


@pytest.mark.heavy
@pytest.mark.parametrize(("filler", "dtype"), DTYPES)
def test_megatrons_own_reader_returns_the_same_documents(mill, filler, dtype):
    rows = exported(mill, filler)
    script = """
import json
from megatron.core.datasets.indexed_dataset import IndexedDataset
data = IndexedDataset("megatron/corpus")
print(json.dumps([data[0].dtype.name, [data[n].tolist() for n in range(len(data))], data.document_indices.tolist()]))
"""
    assert json.loads(run_heavy(script, mill.folder).splitlines()[-1]) == [dtype, rows, list(range(len(rows) + 1))]


@pytest.mark.heavy
def test_megatrons_dataset_keeps_attention_inside_a_document(mill):
    exported(mill, 0)
    script = """
import types
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset
from megatron.core.datasets.utils import Split
import numpy
tokenizer = types.SimpleNamespace(eod=1, vocab_size=300, unique_identifiers={})
config = GPTDatasetConfig(
    random_seed=0, sequence_length=512, blend=(["megatron/corpus"], None), split="1,0,0", tokenizer=tokenizer,
    reset_position_ids=True, reset_attention_mask=True, eod_mask_loss=False, path_to_cache="cache",
)
data = IndexedDataset("megatron/corpus")
sample = GPTDataset(data, "megatron/corpus", numpy.arange(len(data), dtype="int32"), None, Split.train, config)[0]
ends = (sample["tokens"] == 1).long()
document, sees = ends.cumsum(0) - ends, ~sample["attention_mask"][0]
assert document.max() > 0 and (sees == (document[:, None] == document).tril()).all()
print("checked")
"""
    assert run_heavy(script, mill.folder).splitlines()[-1] == "checked"


APART = """
rows = list(trainer.train_dataset)
batch = trainer.data_collator([next(row for row in rows if len(row["seq_lengths"]) > 2), rows[-1]])
first = next(row for row in rows if len(row["seq_lengths"]) > 2)["seq_lengths"][0]
sizes = [sum(row["seq_lengths"]) - len(row["seq_lengths"]) for row in rows]
assert trainer.state.global_step and (trainer.data_collator(rows)["labels"] != -100).sum() == sum(sizes)
inputs = {"use_cache": False} | {key: value for key, value in batch.items() if key != "labels"}
before = trainer.model.eval()(**inputs).logits
inputs["input_ids"][0, :first] = 7
changed = (trainer.model(**inputs).logits != before).any(-1)
assert changed[0, :first].any() and not changed[0, first:].any() and not changed[1].any()
print("checked")
"""


@pytest.mark.heavy
@pytest.mark.parametrize(("page", "pad"), [("pretraining", False), ("pretraining", True), ("chat", False)])
def test_the_manuals_recipes_train_and_keep_documents_apart(mill, page, pad):
    mill.write("a.jsonl", texts.real(20, 60))
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "model")
    mill.run()
    mill.pack(pack__dir=mill.folder / "packed", pack__strategy="best_fit", pack__length=256, pack__pad=pad)
    recipe = manual.block(f"docs/guide-{page}.md", "python")
    assert run_heavy(tiny.MAKE_MODEL + recipe + APART, mill.folder).splitlines()[-1] == "checked"


WITH_PRINTED_SETTINGS = """
import functools, json, trl
from datasets import load_from_disk
from transformers import AutoTokenizer

SFTConfig = functools.partial(trl.SFTConfig, bf16=False, max_steps=1)
trainer = trl.SFTTrainer(model="model", {settings})
trainer.train()
print(json.dumps(sorted(name for name in trainer.evaluate() if name.endswith("_loss"))))
"""


@pytest.mark.heavy
def test_trl_trains_and_evaluates_with_the_printed_settings(mill):
    sources = {}
    for name in ("web", "code"):
        mill.write(f"{name}.jsonl", [f"{name} {number}" for number in range(20)])
        sources[name] = MixSource(dir=str(mill.out), include=[f"{name}.jsonl"])
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "model")
    mill.run()
    result = mill.pack(pack__dir=mill.folder / "packed", mix__sources=sources, select__validation_fraction=0.4)
    (settings,) = re.findall(r"SFTTrainer:\n((?:    .*\n)+)", "\n".join([*pack_lines(result), ""]))
    shown = run_heavy(tiny.MAKE_MODEL + WITH_PRINTED_SETTINGS.format(settings=settings), mill.folder)
    assert json.loads(shown.splitlines()[-1]) == ["eval_validation_code_loss", "eval_validation_web_loss"]
