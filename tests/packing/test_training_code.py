"""What training code reads: Megatron's files, and the DataLoader example of the manual."""

import json
import re
import struct
import subprocess

import numpy as np
import pytest

from pipeline.errors import RefusedError
from tests.support import needs, texts, tiny

# Megatron takes uint16 below 65,500 entries, although up to 65,536 would fit.
DTYPES = [(0, "uint16"), (65_250, "int32"), (70_000, "int32")]


def exported(mill, filler):
    mill.write("a.jsonl", texts.real(3, 500))
    mill.write("b.jsonl", texts.AWKWARD)
    mill.run(tokenizer__path=tiny.save(mill.folder / "tokenizer", tiny.files(filler)))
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
def test_the_manuals_dataloader_example_runs(mill):
    mill.write("a.jsonl", texts.real(40, 3000))
    mill.run()
    mill.pack(pack__dir=mill.folder / "packed", pack__drop_last=True)
    (example,) = re.findall(r"```python\n(.*?)```", (needs.ROOT / "docs/training.md").read_text(), re.DOTALL)
    check = """
assert batch["input_ids"].dtype == torch.int64 and batch["input_ids"].shape[1] == 2048
starts = batch["position_ids"][:, 1:] == 0
assert starts.any() and (starts == (batch["input_ids"][:, :-1] == 1)).all()
print("checked")
"""
    assert run_heavy(example + check, mill.folder).splitlines()[-1] == "checked"
