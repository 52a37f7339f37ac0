"""Preference pairs, and the layouts of packed rows."""

import json
import subprocess
from collections import Counter

import pyarrow.parquet as pq
import pytest

from pipeline.errors import ConfigError, RefusedError
from tests.support import manual, needs
from tests.support.mill import read_table
from tests.support.talks import TEMPLATE, talk, write

pytestmark = pytest.mark.long

PIECES = ["<s><|user|>Q<|/user|>Bot: ", "Yes</s>", "No</s>"]


@pytest.fixture
def pairs(mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    mill.keys |= {"chat__template": mill.folder / "t.jinja", "corpus__text_field": "prompt"}
    mill.keys |= {"corpus__chosen_field": "chosen", "corpus__rejected_field": "rejected"}
    return mill


def decoded(mill, row):
    names = [name for name in row if name.endswith("_ids") and name != "input_ids"]
    return [mill.decode(row[name], skip_special_tokens=False) for name in names]


def test_every_shape_of_a_pair_gives_the_same_row(pairs):
    yes, no = talk("Q", "Yes"), talk("Q", "No")
    write(
        pairs,
        {"prompt": "Q", "chosen": "Yes", "rejected": "No"},
        {"prompt": yes[:1], "chosen": yes[1:], "rejected": no[1:]},
        {"prompt": "Q", "chosen": yes, "rejected": no},
        {"chosen": json.dumps(yes), "rejected": no},
        {"prompt": "Q", "chosen": "Yes", "rejected": "Yes"},
        {"prompt": "Q", "chosen": "Yes", "rejected": ""},
        {"prompt": "Q", "chosen": "No", "rejected": "Yes"},
    )
    assert pairs.run(corpus__max_bad_fraction=1).stats["records"] == {"read": 7, "empty": 0, "rejected": 2}
    assert [decoded(pairs, row) for row in pairs.rows()[:4]] == [PIECES] * 4
    assert [row["row"] for row in pairs.removed(select__dedup="exact")] == [1, 2, 3]
    assert " x N" in pairs.cli("show").stdout
    assert pairs.verify().ok
    with pytest.raises(RefusedError, match="preference pairs"):
        pairs.export(export__dir=pairs.folder / "e", export__drop_masks=True)


def test_a_side_is_an_answer_and_all_before_it_is_the_prompt(pairs):
    yes, no = talk("Q", "A", "R", "Yes"), talk("Q", "A", "R", "No")
    system = {"role": "system", "content": "S"}
    write(
        pairs,
        *({"prompt": prompt, "chosen": yes, "rejected": no} for prompt in ("Q", "R ", None)),
        {"chosen": "Hello there", "rejected": "Help"},
        {"chosen": [system, *talk("Q", "Yes")], "rejected": [system, *talk("R", "No")]},
        {"prompt": "Q", "chosen": [yes[1] | {"train": False}, *yes[2:]], "rejected": no[3:]},
    )
    pairs.run(corpus__max_bad_fraction=1)
    prompt = "<s><|user|>Q<|/user|>Bot: A</s><|user|>R<|/user|>Bot: "
    assert [decoded(pairs, row) for row in pairs.rows()] == [[prompt, *PIECES[1:]]] * 3
    plain, apart, marked = (reject["reason"] for reject in pairs.rejects())
    assert "chat.template=none" in plain
    assert "start with an answer" in apart
    assert "not to be learned" in marked
    with pytest.raises(ConfigError, match="needs a row of its own"):
        pairs.pack(pack__dir=pairs.folder / "p", pack__strategy="best_fit")


def test_show_takes_the_prompt_from_the_labels(pairs):
    write(pairs, {"prompt": "Q", "chosen": "Well, yes", "rejected": "Well, no"})
    pairs.run()
    pairs.pack(pack__dir=pairs.folder / "p", pack__layout="labels")
    (found,) = pairs.show(pack__dir=pairs.folder / "p", show__index=0).documents
    assert found.rejected_ids == pairs.rows()[0]["rejected_ids"]


def test_plain_strings_without_a_template_or_a_prompt(pairs):
    write(pairs, {"chosen": "The sky is blue", "rejected": "The sky is green"})
    pairs.run(chat__template=None, encode__bos=True)
    assert decoded(pairs, pairs.rows()[0]) == ["<s>The sky is", " blue</s>", " green</s>"]


def test_the_layouts_of_pairs(pairs):
    write(pairs, {"prompt": "Q", "chosen": "Yes", "rejected": "No"})
    pairs.run()
    rows = {}
    for layout in ("trl", "reward", "labels"):
        pairs.pack(pack__dir=pairs.folder / layout, pack__layout=layout, select__validation_fraction=1e-9)
        (rows[layout],) = read_table(pairs.folder / layout / "train").to_pylist()
        (found,) = pairs.show(pack__dir=pairs.folder / layout, show__index=0).documents
        assert found.rejected_ids == rows["trl"]["rejected_ids"]
        written = Counter(id for name, ids in rows[layout].items() if name.endswith("_ids") for id in ids)
        assert (
            dict(zip(*pq.read_table(pairs.folder / layout / "tokens.parquet").to_pydict().values(), strict=True))
            == written
        )
    assert decoded(pairs, rows["trl"]) == PIECES
    assert len(rows["trl"]) == 3
    assert decoded(pairs, rows["reward"]) == [PIECES[0] + PIECES[1], PIECES[0] + PIECES[2]]
    assert rows["labels"]["chosen_labels"] == [-100] * len(rows["trl"]["prompt_ids"]) + rows["trl"]["chosen_ids"]


def test_labels_and_the_attention_mask_of_conversations(mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    write(mill, talk("Q", "A"), talk("Q", "A"))
    mill.run(chat__template=mill.folder / "t.jinja", corpus__messages_field="messages")
    ids, mask = (mill.rows()[0][name] for name in ("input_ids", "assistant_masks"))
    labels, size = [id if on else -100 for id, on in zip(ids, mask, strict=True)], len(ids)
    mill.keys |= {"pack__dir": mill.folder / "p", "pack__layout": "labels"}
    mill.pack(pack__length=2 * size + 1)
    alone = {"input_ids": ids, "labels": labels, "attention_mask": [1] * size}
    assert read_table(mill.folder / "p/train").to_pylist() == [alone] * 2
    assert [found.assistant_masks for found in mill.show(show__index=0).documents] == [mask]


SAME_LOSS = """
import torch, trl
from datasets import load_dataset, load_from_disk
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig

tokenizer = AutoTokenizer.from_pretrained("out/tokenizer")
sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, num_labels=1)
config = LlamaConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **sizes)
AutoModelForCausalLM.from_config(config).save_pretrained("dpo")
AutoModelForSequenceClassification.from_config(config).save_pretrained("rm")

def losses(trainer, options, model, rows):
    settings = dict(max_length=None, bf16=False, use_cpu=True, max_steps=3, logging_steps=1, learning_rate=0.01)
    own = trainer(model=model, processing_class=tokenizer, train_dataset=rows, args=options("run", **settings))
    own.train()
    return [entry["loss"] for entry in own.state.log_history if "loss" in entry]

raw = load_dataset("json", data_files="corpus/a.jsonl", split="train", cache_dir="cache")
for ours, theirs, options, model, folder in [
    (TokenizedDPOTrainer, trl.DPOTrainer, trl.DPOConfig, "dpo", "trl"),
    (trl.RewardTrainer, trl.RewardTrainer, trl.RewardConfig, "rm", "reward"),
]:
    found = losses(ours, options, model, load_from_disk(folder)["train"])
    assert len(set(found)) == 3 and found == losses(theirs, options, model, raw), found
"""


@pytest.mark.heavy
def test_trl_gets_the_loss_that_it_gets_from_the_records(pairs):
    sides = [(talk(f"Question {n}", f"Good {n * n}"), talk("", "Bad " * (n + 1))) for n in range(12)]
    write(pairs, *({"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]} for good, bad in sides))
    pairs.run()
    for layout in ("trl", "reward"):
        pairs.pack(pack__dir=pairs.folder / layout, pack__layout=layout, pack__shuffle=False)
    subclass = manual.block("docs/chat.md", "python")
    subprocess.run([needs.environment("heavy", "test-heavy"), "-c", subclass + SAME_LOSS], cwd=pairs.folder, check=True)


def test_select_never_cuts_a_pair_after_a_turn(pairs):
    write(pairs, *({"prompt": "Q", "chosen": answer, "rejected": "No"} for answer in ("Yes", "Yes " * 100)))
    pairs.run()
    removed = pairs.removed(pack__strategy="best_fit", pack__too_long="turns", pack__length=60)
    assert [(row["row"], row["reason"]) for row in removed] == [(1, "length")]
