"""The settings with which a trainer reads a pack, as `pack` prints them.

The layout decides the trainer. The settings are written in that trainer's own language, Python or YAML, and indented
under a heading, so that they can be copied. `make test-heavy` trains axolotl, LLaMA-Factory and TRL's SFTTrainer with
exactly these lines.
"""

import json
from dataclasses import dataclass

from pipeline.write.pack import PackFigures

# The start of the name of every held-out split. A mix has one for each source, such as `validation_web`.
_VALIDATION = "validation"
# What the settings call the local copy of a pack that lies in a bucket.
_LOCAL_COPY = "PACK"

# The lines of settings for each trainer, by the trainer's name.
Settings = dict[str, list[str]]


@dataclass(frozen=True)
class _Run:
    """One training run: a split of a snapshot. A mix has such a split for each stage."""

    snapshot: str
    split: str
    figures: PackFigures

    @property
    def held_out(self) -> list[str]:
        """The names of the validation splits that have any rows."""
        return [name for name, split in self.figures.splits.items() if name.startswith(_VALIDATION) and split.rows]


def trainer_lines(figures: PackFigures, folder: str, snapshot: str) -> list[str]:
    """Return the settings for each training split of the pack in `folder`. `snapshot` is the path of its snapshot."""
    lines = []
    if "://" in folder:
        # `datasets` cannot follow a snapshot's relative paths in a bucket.
        lines.append(f"Copy {folder} to a disk. The settings below call that copy {_LOCAL_COPY}.")
        snapshot = _LOCAL_COPY + snapshot.removeprefix(folder.rstrip("/"))
    for split in figures.splits:
        if split.startswith(_VALIDATION):
            continue
        run = _Run(snapshot, split, figures)
        settings = _labels_settings(run) if figures.layout == "labels" else _trl_settings(run)
        for trainer, trainer_settings in settings.items():
            lines.append(f"For {split}, give {trainer}:")
            lines += [f"    {line}" for line in trainer_settings]
    return lines


def _trl_settings(run: _Run) -> Settings:
    dataset = f"load_from_disk({_quoted(run.snapshot)})"
    lines = [f"train_dataset={dataset}[{_quoted(run.split)}],"]
    if len(run.held_out) == 1:
        lines.append(f"eval_dataset={dataset}[{_quoted(run.held_out[0])}],")
    elif run.held_out:
        lines.append(f"eval_dataset={{name: {dataset}[name] for name in {json.dumps(run.held_out)}}},")
    lines.append(f"processing_class=AutoTokenizer.from_pretrained({_quoted(f'{run.snapshot}/tokenizer')}),")
    if any(split.padding for split in run.figures.splits.values()):
        # TRL cannot read padded rows.
        lines += ["data_collator=collate,", "args=TrainingArguments(remove_unused_columns=False),"]
        return {"transformers' Trainer, with `collate` from docs/guide-pretraining.md": lines}
    if run.figures.layout == "reward":
        trainer, config = "TRL's RewardTrainer", "RewardConfig"
    elif run.figures.has_pairs:
        trainer, config = "TokenizedDPOTrainer from docs/chat.md", "DPOConfig"
    else:
        trainer, config = "TRL's SFTTrainer", "SFTConfig"
    # By default, TRL cuts or drops whatever exceeds 1,024 tokens.
    return {trainer: [*lines, f"args={config}(max_length=None),"]}


def _labels_settings(run: _Run) -> Settings:
    if run.figures.has_pairs:
        # axolotl takes pairs only as text.
        return {"LLaMA-Factory": _llama_factory(run)}
    return {"axolotl": _axolotl(run), "LLaMA-Factory": _llama_factory(run)}


def _axolotl(run: _Run) -> list[str]:
    path = _quoted(run.snapshot)
    lines = [f"datasets: [{{path: {path}, split: {run.split}}}]"]
    length = run.figures.splits[run.split].length or 0
    if run.held_out:
        entries = ", ".join(f"{{path: {path}, split: {name}}}" for name in run.held_out)
        lines.append(f"test_datasets: [{entries}]")
        # axolotl has one limit for all, and a stage's rows may be shorter than those of a validation split.
        length = max(length, *(run.figures.splits[name].longest for name in run.held_out))
    return [*lines, f"tokenizer_config: {_quoted(f'{run.snapshot}/tokenizer')}", f"sequence_len: {length}"]


def _llama_factory(run: _Run) -> list[str]:
    # Of a folder of splits, LLaMA-Factory trains only on `train`. So a stage is given by its own folder.
    is_stage = run.split != "train"
    path = f"{run.snapshot}/{run.split}" if is_stage else run.snapshot
    # It demands the names of datasets, although it does not look them up when it has a `tokenized_path`.
    lines = [f"tokenized_path: {_quoted(path)}", f"dataset: {run.split}"]
    if run.held_out and not is_stage:
        lines.append(f"eval_dataset: {_VALIDATION}")
    # Text is trained as `sft` too, since `pt` would ignore the labels.
    # A template other than `empty` can change the tokenizer.
    return [*lines, f"stage: {'dpo' if run.figures.has_pairs else 'sft'}", "template: empty"]


def _quoted(text: str) -> str:
    """Quote a text in a way that both Python and YAML read."""
    return json.dumps(text, ensure_ascii=False)
