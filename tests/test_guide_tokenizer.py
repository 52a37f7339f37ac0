"""The guide to tokenizers works as it is written."""

import json
import os
import subprocess

import pytest

from tests.support import needs, oracle, texts, tiny
from tests.support.manual import block, follow
from tests.support.mill import jsonl, read_table

PAGE = "docs/guide-tokenizer.md"
IN_GREEK_LETTERS = str.maketrans("abcdefghijklmnopqrstuvwxyz", "αβψδεφγηιξκλμνοπϙρστθωςχυζ")
CHECK = """
old = AutoModelForCausalLM.from_pretrained("model")
new = AutoModelForCausalLM.from_pretrained("extended-model")
old_ids = torch.tensor([AutoTokenizer.from_pretrained("model")("in the end").input_ids])
assert torch.allclose(new(old_ids).logits[..., :272], old(old_ids).logits[..., :272], atol=1e-6)
for layer in ("get_input_embeddings", "get_output_embeddings"):
    old_rows, new_rows = getattr(old, layer)().weight, getattr(new, layer)().weight
    for token in new_tokens:
        assert torch.allclose(new_rows[token["id"]], old_rows[token["pieces"]].mean(dim=0))
ids = AutoTokenizer.from_pretrained("extended-model")("<|tool|> τηε", return_tensors="pt").input_ids
print(json.dumps([ids[0].tolist(), list(new(ids).logits.shape), new(ids, labels=ids).loss.isfinite().item()]))
"""


def lay_out_inputs(folder):
    """What the guide says that the reader has. Returns some of the Greek, which is English in Greek letters."""
    tiny.save(folder / "model")
    lower_case = tiny.files()
    lower_case["tokenizer.json"]["normalizer"] = {"type": "Lowercase"}
    tiny.save(folder / "rival", lower_case)
    words = texts.prose()
    english = [" ".join(words[start : start + 200]) for start in range(0, len(words), 200)]
    greek = [text.lower().translate(IN_GREEK_LETTERS) for text in english[::2]]
    for language, documents in (("english", english), ("greek", greek)):
        (folder / "data" / language).mkdir(parents=True)
        (folder / "data" / language / "a.jsonl").write_bytes(jsonl(documents))
    return greek


@pytest.mark.slow
def test_the_commands_give_tokenizers_that_load_in_transformers(tmp_path):
    greek = lay_out_inputs(tmp_path)
    printed = follow(PAGE, tmp_path)
    rows = [line.replace("* best", "best").split() for line in printed.splitlines()]
    assert ["folder", "text", "model", "rival", "!"] in rows
    assert "loses text" in (tmp_path / "candidates.html").read_text()
    assert "model passes" in printed
    assert ["folder", "text", "model", "extended", "fresh"] in rows
    last_english_row = [row for row in rows if row[:1] == ["english"]][-1]
    assert last_english_row[-1] == "best"
    assert "Trained 8,000 entries" in printed
    assert "Added 2,002 tokens" in printed
    assert "tokens before" in printed
    folders = [tmp_path / name for name in ("fresh/tokenizer", "extended/tokenizer", "model")]
    fresh, extended, old = oracle.ask("auto", folders=folders, texts=greek[-1:])
    assert fresh["ids"] == [read_table(tmp_path / "tokens")["input_ids"].to_pylist()[-1][:-1]]
    assert extended["size"] == old["size"] + 2002
    assert len(extended["ids"][0]) < 0.3 * len(old["ids"][0])


@pytest.mark.heavy
def test_the_code_gives_each_new_token_the_mean_of_its_pieces(tmp_path):
    python = needs.environment("heavy", "test-heavy")
    lay_out_inputs(tmp_path)
    follow(PAGE, tmp_path)
    script = tiny.MAKE_MODEL + block(PAGE, "python") + CHECK
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    shown = subprocess.check_output([python, "-c", script], cwd=tmp_path, env=offline, text=True)
    ids, shape, has_finite_loss = json.loads(shown.splitlines()[-1])
    assert ids[0] == 272
    assert ids[1] > 273
    assert shape == [1, 2, 272 + 2002]
    assert has_finite_loss
