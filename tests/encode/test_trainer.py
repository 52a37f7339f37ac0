"""The manual's way from a ShareGPT file to TRL, on a tiny model."""

import json
import os
import subprocess

import pytest

from tests.support import needs, tiny
from tests.support.manual import ANSWERS, block, follow, lay_out_inputs

# The tokens that count are those whose logits the trainer's loss depends on.
CHECK = """
import json, torch
batch = trainer.data_collator(list(trainer.train_dataset))
trainer.model.eval()
loss = trainer.compute_loss(trainer.model, dict(batch)).item()
logits = trainer.model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
losses = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
rows = load_from_disk("packed")["train"]
masked = torch.cat([row[: len(mask) - 1][torch.tensor(mask[1:]).bool()] for row, mask in zip(losses, rows["assistant_masks"])])
text = trainer.processing_class.decode(batch["labels"][batch["labels"] != -100])
print(json.dumps([trainer.state.global_step, loss, masked.mean().item(), text]))
"""  # noqa: E501


@pytest.mark.heavy
def test_the_manuals_code_trains_on_the_answers_alone(tmp_path):
    python, page = needs.environment("heavy", "test-heavy"), "docs/guide-chat.md"
    lay_out_inputs(tmp_path)
    follow(page, tmp_path)
    script, offline = tiny.MAKE_MODEL + block(page, "python") + CHECK, os.environ | {"HF_HUB_OFFLINE": "1"}
    shown = subprocess.check_output([python, "-c", script], cwd=tmp_path, env=offline, text=True)
    steps, loss, loss_of_masked, text = json.loads(shown.splitlines()[-1])
    assert steps > 0
    assert loss == pytest.approx(loss_of_masked, rel=1e-4)
    assert sorted(text.split("</s>")) == sorted(["", "A quince.", *ANSWERS])
