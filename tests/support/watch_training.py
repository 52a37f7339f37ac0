"""Train with axolotl or LLaMA-Factory, and record what the model is really given.

    python watch_training.py TRAINER FOLDER...

This runs in the trainer's own environment. Each folder has the trainer's `config.yaml`, and `sequences.json` with the
ids of every sequence that is expected. It gets `seen.json`, with an entry for each that is found in a training batch.
"""

import json
import sys
from pathlib import Path

import torch
import yaml


class Watcher:
    """A hook that is called after each forward pass of any module."""

    def __init__(self, sequences):
        self.sequences = sequences
        self.seen = []
        self.is_replaying = False

    def __call__(self, module, arguments, inputs, output):
        is_training = module.training and torch.is_grad_enabled()
        if type(module).__name__ != "LlamaForCausalLM" or not is_training or self.is_replaying:
            return
        found = list(self.find(inputs["input_ids"].tolist()))
        before = self.hidden_states(module, inputs, inputs["input_ids"])
        for row, span in found:
            other_ids = inputs["input_ids"].clone()
            other_ids[row, span] = 7
            has_changed = (self.hidden_states(module, inputs, other_ids) != before).any(-1)
            labels = inputs.get("labels")
            self.seen.append(
                {
                    "ids": inputs["input_ids"][row, span].tolist(),
                    "labels": None if labels is None else labels[row, span].tolist(),
                    "sequences_in_row": sum(other_row == row for other_row, _ in found),
                    "sequences_in_batch": len(found),
                    "changes_itself": bool(has_changed[row, span].any()),
                    "changes_others": any(has_changed[other].any() for other in found if other != (row, span)),
                }
            )

    def find(self, batch):
        """Yield the row and the span of each expected sequence in the batch."""
        for row, ids in enumerate(batch):
            for sequence in self.sequences:
                for start in range(len(ids) - len(sequence) + 1):
                    if ids[start : start + len(sequence)] == sequence:
                        yield row, slice(start, start + len(sequence))

    def hidden_states(self, model, inputs, ids):
        """Run the batch again with these ids, and with the trainer's own masks and positions."""
        self.is_replaying = True
        with torch.no_grad():
            output = model(**inputs | {"input_ids": ids, "output_hidden_states": True})
        self.is_replaying = False
        return output.hidden_states[-1]


def axolotl(config):
    from axolotl.cli.train import do_cli

    do_cli(str(config))


def llamafactory(config):
    from llamafactory.train.tuner import run_exp

    run_exp(yaml.safe_load(config.read_text()))


if __name__ == "__main__":
    train = {"axolotl": axolotl, "llamafactory": llamafactory}[sys.argv[1]]
    for folder in map(Path, sys.argv[2:]):
        watcher = Watcher(json.loads((folder / "sequences.json").read_text()))
        with torch.nn.modules.module.register_module_forward_hook(watcher, with_kwargs=True):
            train(folder / "config.yaml")
        (folder / "seen.json").write_text(json.dumps(watcher.seen))
