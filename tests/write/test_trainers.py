"""axolotl and LLaMA-Factory train a tiny Llama on our packs, with the settings that `pack` prints."""

import json
import os
import re
import subprocess

import datasets
import pytest
import yaml

from pipeline import MixSource, MixStage
from pipeline.cli.text_derived import pack_lines
from tests.support import needs, texts, tiny
from tests.support.mill import read_table
from tests.support.talks import TEMPLATE, talk, write

pytestmark = pytest.mark.heavy

NO_TELEMETRY = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
}
# What a user adds to the printed settings: the model, and how to train it.
OWN_SETTINGS = {
    "axolotl": {
        "base_model": "model",
        "num_epochs": 1,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "learning_rate": 0.001,
        "optimizer": "adamw_torch",
        "attn_implementation": "sdpa",
        "bf16": False,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
    },
    "llamafactory": {
        "model_name_or_path": "model",
        "do_train": True,
        "finetuning_type": "full",
        "num_train_epochs": 1,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "report_to": "none",
    },
}
HEADINGS = {"axolotl": "axolotl", "llamafactory": "LLaMA-Factory"}
# Each case is a pack, and any further settings.
CASES = {
    "axolotl": {
        "conversations": ("conversations", {}),
        "text": ("text", {}),
        "sample_packing": (
            "conversations",
            {"sample_packing": True, "eval_sample_packing": False, "micro_batch_size": 1},
        ),
    },
    "llamafactory": {"conversations": ("conversations", {}), "text": ("text", {}), "pairs": ("pairs", {})},
}
ALL_CASES = [(trainer, case) for trainer, cases in CASES.items() for case in cases]
# This one is not a pack of ours. It has two conversations in each row, to show that the check notices a leak.
CASES["llamafactory"]["joined"] = ("conversations", {"tokenized_path": "joined_rows", "eval_dataset": None})


@pytest.fixture(scope="module")
def packs(new_mill):
    """For each kind of pack: its mill, its training split, and what `pack` printed."""
    mills = {kind: new_mill() for kind in ("conversations", "text", "pairs")}
    template = mills["conversations"].folder / "t.jinja"
    template.write_text(TEMPLATE)
    write(mills["conversations"], *(talk(f"Question {n}?", f"Answer {n}" + "!" * n) for n in range(24)))
    mills["conversations"].run(chat__template=template, corpus__messages_field="messages")
    write(mills["pairs"], *({"prompt": f"Q{n}", "chosen": "Yes" * n, "rejected": "No"} for n in range(1, 9)))
    fields = {"corpus__text_field": "prompt", "corpus__chosen_field": "chosen", "corpus__rejected_field": "rejected"}
    mills["pairs"].run(chat__template=template, **fields)
    mills["text"].write("a.jsonl", [" ".join(texts.prose()[n * 200 : n * 200 + 200])[:200] for n in range(6)])
    mills["text"].run()
    keys = {
        "conversations": {"select__validation_fraction": 0.3},
        "pairs": {},
        "text": {
            "mix__sources": {"web": MixSource(dir=str(mills["text"].out))},
            "mix__stages": {"stable": MixStage(tokens=900, weights={"web": 1})},
        },
    }
    found = {}
    for kind, mill in mills.items():
        result = mill.pack(pack__dir=mill.folder / "packed", pack__layout="labels", pack__length=128, **keys[kind])
        found[kind] = mill, next(iter(result.figures["splits"])), "\n".join(pack_lines(result)) + "\n"
    return found


def expected_rows(mill, split):
    """The ids and the labels of each sequence in a pack. A pair has two."""
    rows = read_table(mill.folder / "packed" / split).to_pylist()
    sides = [""] if "input_ids" in rows[0] else ["chosen_", "rejected_"]
    return [(row[f"{side}input_ids"], row[f"{side}labels"]) for row in rows for side in sides]


def save_joined_rows(mill, split, folder):
    rows = read_table(mill.folder / "packed" / split).to_pylist()
    joined = [
        {name: one[name] + other[name] for name in one} for one, other in zip(rows[::2], rows[1::2], strict=False)
    ]
    datasets.Dataset.from_list(joined).save_to_disk(folder)


def train(trainer, packs, folder):
    """Run all the cases of a trainer in one process, since its imports take most of the time."""
    python = needs.environment(trainer, "test-heavy")
    tiny.save(folder / "model")
    save_joined_rows(*packs["conversations"][:2], folder / "joined_rows")
    for case, (kind, more_settings) in CASES[trainer].items():
        mill, split, printed = packs[kind]
        (settings,) = re.findall(rf"give {HEADINGS[trainer]}:\n((?:    .*\n)+)", printed)
        config = OWN_SETTINGS[trainer] | yaml.safe_load(settings) | more_settings | {"output_dir": f"{case}/trained"}
        (folder / case).mkdir()
        (folder / case / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / case / "sequences.json").write_text(json.dumps([ids for ids, _ in expected_rows(mill, split)]))
    environment = os.environ | NO_TELEMETRY | {"HF_HOME": str(folder / "cache")}
    script = tiny.MAKE_MODEL + (needs.ROOT / "tests/support/watch_training.py").read_text()
    (folder / "watch.py").write_text(script)
    subprocess.run([python, "watch.py", trainer, *CASES[trainer]], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture(scope="module")
def runs(packs, tmp_path_factory):
    """A function that gives the folder of a finished run."""
    folders = {}

    def folder_of(trainer, case):
        if trainer not in folders:
            folders[trainer] = None
            folders[trainer] = train(trainer, packs, tmp_path_factory.mktemp(trainer))
        assert folders[trainer], f"{trainer} has failed in an earlier test"
        return folders[trainer] / case

    return folder_of


@pytest.mark.parametrize(("trainer", "case"), ALL_CASES)
def test_the_model_is_trained_on_every_row_with_its_labels(packs, runs, trainer, case):
    seen = json.loads((runs(trainer, case) / "seen.json").read_text())
    mill, split, _ = packs[CASES[trainer][case][0]]
    expected = expected_rows(mill, split)
    assert sorted(entry["ids"] for entry in seen) == sorted(ids for ids, _ in expected)
    if case != "pairs":  # For pairs, the trainer computes the loss outside the model.
        assert sorted((entry["ids"], entry["labels"]) for entry in seen) == sorted(expected)
    assert (runs(trainer, case) / "trained/model.safetensors").exists()
    assert mill.verify(pack__dir=mill.folder / "packed").ok


@pytest.mark.parametrize(("trainer", "case"), ALL_CASES)
def test_changing_one_sequence_leaves_the_hidden_states_of_the_others_alone(runs, trainer, case):
    seen = json.loads((runs(trainer, case) / "seen.json").read_text())
    neighbours = "sequences_in_row" if case == "sample_packing" else "sequences_in_batch"
    assert max(entry[neighbours] for entry in seen) > 1
    assert all(entry["changes_itself"] for entry in seen)
    assert not any(entry["changes_others"] for entry in seen)


def test_the_check_notices_attention_that_crosses_conversations(runs):
    seen = json.loads((runs("llamafactory", "joined") / "seen.json").read_text())
    # The first conversation of each row changes the second.
    assert sum(entry["changes_others"] for entry in seen) == len(seen) / 2 > 0
