"""Every key, with its type and default. Hydra uses these classes as its schema.

`docs/configuration.md` explains each key.
"""

import os
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pipeline.config.marks import Between, ForFormats, InRecipe, OneOf, marked

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Marks a folder as ours: safe to write into, and not part of a corpus that it lies in.
MARKER = "tokenmill.json"


Share = Annotated[float, Between(0, 1)]
Seed = Annotated[int, Between(0, 2**63)]
RULE_SETS = OneOf("gopher", "repetition", "fineweb")


class _Section:
    def __post_init__(self) -> None:
        """Let Python callers pass paths wherever a string is declared."""
        for name, value in vars(self).items():
            if isinstance(value, os.PathLike):
                setattr(self, name, os.fspath(value))
            elif isinstance(value, list | tuple):
                setattr(self, name, [os.fspath(v) if isinstance(v, os.PathLike) else v for v in value])


@dataclass(kw_only=True)
class TokenizerConfig(_Section):
    preset: str | None = "whitespace-32k"
    path: str | None = None
    revision: str | None = None
    vocabulary: str | None = None


@dataclass(kw_only=True)
class TrainConfig(_Section):
    vocab_size: Annotated[int | None, Between(1, 2**24)] = None
    sample_mb: Annotated[float, Between(0.001)] = 64
    seed: Seed = 0


@dataclass(kw_only=True)
class ValidateConfig(_Section):
    strict: bool = False
    ignore: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class CorpusConfig(_Section):
    path: Any = None  # a string or a list of them, which OmegaConf has no type for
    dataset: str | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    format: Annotated[str, InRecipe()] = "auto"
    encoding: Annotated[str, ForFormats("jsonl", "json", "csv", "tsv", "text")] = "utf-8"
    records_field: Annotated[str | None, ForFormats("jsonl", "json"), InRecipe(at_default=False)] = None
    text_field: Any = "text"  # a string or a list of them
    text_template: str | None = None
    pair_field: str | None = None
    messages_field: str | None = None
    completion_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    tools_field: str = "tools"
    id_field: Annotated[str, InRecipe()] = "id"
    keep_fields: Annotated[list[str], InRecipe()] = field(default_factory=list)
    blocklist: str | None = None
    restore_purged: bool = False
    mask: Annotated[list[str], OneOf("email", "ip", "phone", "card")] = field(default_factory=list)
    mask_with: dict[str, str] = field(default_factory=dict)
    delimiter: Annotated[str | None, ForFormats("csv", "tsv"), InRecipe()] = None
    quoted: Annotated[bool, ForFormats("csv", "tsv"), InRecipe()] = True
    text_unit: Annotated[str, OneOf("file", "line"), ForFormats("text"), InRecipe()] = "file"
    separator: Annotated[str | None, ForFormats("text"), InRecipe()] = None
    newlines: Annotated[str, OneOf("keep", "lf"), InRecipe()] = "keep"
    max_bad_fraction: Share = 0.001
    max_record_mb: Annotated[float, Between(0.0001, 1024)] = 64
    max_removed_fraction: Share = 0.5
    split_mb: Annotated[float, Between(0, 10**9)] = 24

    @property
    def max_record_bytes(self) -> int:
        return int(self.max_record_mb * 1e6)

    @property
    def is_remote(self) -> bool:
        return bool(self.dataset) or any("://" in path for path in [*self.paths(), self.blocklist or ""])

    @property
    def is_chat(self) -> bool:
        return any(name is not None for name in (self.messages_field, self.completion_field, self.chosen_field))

    def paths(self) -> list[str]:
        given = self.path if isinstance(self.path, list) else [self.path]
        return [str(path) for path in given if path not in (None, "")]


@dataclass(kw_only=True)
class EncodeConfig(_Section):
    bos: bool | str = "auto"
    eos: bool | str = "auto"
    bos_token: str | None = None
    eos_token: str | None = None
    special_tokens: Annotated[str, OneOf("text", "match")] = "text"
    engine: Annotated[str, OneOf("auto", "tokenizers", "gigatoken")] = "auto"


@dataclass(kw_only=True)
class ChatConfig(_Section):
    template: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    train_on: Annotated[str, OneOf("assistant", "last", "all")] = "assistant"
    date: str | None = None
    turns: Annotated[str, OneOf("auto", "one")] = "auto"
    allow_loss: Annotated[list[str], OneOf("messages", "reasoning", "calls", "tools", "documents", "label")] = field(
        default_factory=list
    )


@dataclass(kw_only=True)
class OutputConfig(_Section):
    dir: str | None = None
    rebuild: bool = False
    dtype: Annotated[str, OneOf("auto", "uint16", "uint32")] = "auto"
    part_mb: Annotated[float, Between(0.0001)] = 256


@dataclass(kw_only=True)
class GatesConfig(_Section):
    max_unk_rate: Annotated[float | None, Between(0, 1)] = None
    max_special_literals: Annotated[int | None, Between(0)] = None
    max_whitespace_share: Annotated[float | None, Between(0, 1)] = None
    max_drift: Annotated[float | None, Between(0)] = None


@dataclass(kw_only=True)
class ExecutorConfig(_Section):
    name: str = "local"
    address: str = "auto"
    tasks: Annotated[int, Between(1)] = 16
    concurrency: Annotated[int | None, Between(1)] = None
    partition: str | None = None
    account: str | None = None
    time: str = "04:00:00"
    cpus: Annotated[int | None, Between(1)] = None
    memory: str | None = None
    sbatch: dict[str, str] = field(default_factory=dict)
    log_dir: str | None = None
    wait: bool = True


@dataclass(kw_only=True)
class TaskConfig(_Section):
    index: int | None = None
    count: Annotated[int | None, Between(1)] = None


@dataclass(kw_only=True)
class GcConfig(_Section):
    keep: Annotated[int, Between(1)] = 3
    dry_run: bool = False


@dataclass(kw_only=True)
class PurgeConfig(_Section):
    dry_run: bool = False
    drop_pinned: bool = False
    keep_copies: bool = False


@dataclass(kw_only=True)
class ShowConfig(_Section):
    id: str | None = None
    source: str | None = None
    row: Annotated[int | None, Between(0, 2**62)] = None
    text: str | None = None
    token: str | None = None
    limit: Annotated[int, Between(1)] = 10
    index: Annotated[int | None, Between(0)] = None
    split: str = "train"


@dataclass(kw_only=True)
class SelectConfig(_Section):
    min_tokens: Annotated[int | None, Between(0)] = None
    max_tokens: Annotated[int | None, Between(1)] = None
    where: list[str] = field(default_factory=list)
    blocked_domains: str | None = None
    url_field: str = "url"
    quality: Annotated[list[str], RULE_SETS] = field(default_factory=list)
    thresholds: dict[str, float | None] = field(default_factory=dict)
    validation_fraction: Annotated[float, Between(0, 0.999)] = 0.0
    split_seed: Seed = 0
    split_by: str = "ids"
    forget_held_out: bool = False
    max_lost_fraction: Share = 0.5
    benchmarks: list[str] = field(default_factory=list)
    benchmark_fields: list[str] = field(default_factory=list)
    overlap_words: Annotated[int, Between(3, 200)] = 13
    dedup: str = "off"
    dedup_by: str | None = None
    similarity: Annotated[float, Between(0.1, 1)] = 0.8
    dir: str | None = None

    @property
    def dedup_mode(self) -> str:
        """YAML reads a bare `off` as false."""
        return "off" if str(self.dedup) == "False" else self.dedup


@dataclass(kw_only=True)
class MixSource(_Section):
    dir: str | None = None
    snapshot: int | None = None
    include: list[str] = field(default_factory=list)
    weight: Annotated[float | None, Between(0)] = None
    epochs: Annotated[float | None, Between(0)] = None
    where: list[str] = field(default_factory=list)
    quality: Annotated[list[str] | None, RULE_SETS] = None


@dataclass(kw_only=True)
class MixStage(_Section):
    tokens: Any = None
    weights: dict[str, float] = field(default_factory=dict)
    length: Annotated[int | None, Between(1, 2**24)] = None


@dataclass(kw_only=True)
class MixConfig(_Section):
    sources: dict[str, MixSource] = field(default_factory=dict)
    tokens: Any = None  # a number, or a string such as 2B
    stages: dict[str, MixStage] = field(default_factory=dict)
    by: Annotated[str, OneOf("tokens", "trained_tokens")] = "tokens"
    max_epochs: Annotated[float, Between(0.000001, 10**6)] = 4
    seed: Seed = 0
    same_framing: bool = True


@dataclass(kw_only=True)
class PackConfig(_Section):
    dir: str | None = None
    length: Annotated[int, Between(1, 2**24)] = 2048
    strategy: Annotated[str, OneOf("auto", "concat", "best_fit", "none")] = "auto"
    too_long: Annotated[str, OneOf("refuse", "drop", "turns")] = "refuse"
    layout: Annotated[str, OneOf("trl", "labels", "reward")] = "trl"
    drop_last: bool = False
    pad: bool = False
    pad_id: Annotated[int | None, Between(0)] = None
    shuffle: bool = True
    seed: Seed = 0
    fim_rate: Share = 0.0
    fim_spm_rate: Share = 0.5
    fim_tokens: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class ExportConfig(_Section):
    dir: str | None = None
    format: Annotated[str, OneOf("megatron", "nanotron", "olmo", "llmc")] = "megatron"
    name: str = "corpus"
    part_tokens: Any = None  # a number, or a string such as 2B
    shuffle: bool | None = None
    drop_masks: bool = False


@dataclass(kw_only=True)
class CompareConfig(_Section):
    dirs: list[str] = field(default_factory=list)
    by: str | None = None
    report: str | None = None


@dataclass(kw_only=True)
class Config:
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validate: ValidateConfig = field(default_factory=ValidateConfig)
    corpus: CorpusConfig = field(default_factory=CorpusConfig)
    encode: EncodeConfig = field(default_factory=EncodeConfig)
    chat: ChatConfig = field(default_factory=ChatConfig)
    output: OutputConfig = field(default_factory=OutputConfig)
    gates: GatesConfig = field(default_factory=GatesConfig)
    executor: ExecutorConfig = field(default_factory=ExecutorConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    gc: GcConfig = field(default_factory=GcConfig)
    purge: PurgeConfig = field(default_factory=PurgeConfig)
    show: ShowConfig = field(default_factory=ShowConfig)
    select: SelectConfig = field(default_factory=SelectConfig)
    mix: MixConfig = field(default_factory=MixConfig)
    pack: PackConfig = field(default_factory=PackConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)
    workers: Annotated[int | None, Between(1)] = None
    snapshot: Annotated[int | None, Between(1)] = None
    format: Annotated[str, OneOf("text", "json")] = "text"


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """The values of a config by dotted key."""
    flat: dict[str, Any] = {}
    for item in fields(section):
        value = getattr(section, item.name)
        flat |= flatten(value, f"{prefix}{item.name}.") if is_dataclass(value) else {prefix + item.name: value}
    return flat


def text_keys() -> set[str]:
    """The keys whose value is text, however much it looks like a number or a list."""
    sections = {"": Config} | {f"{item.name}.": item.type for item in fields(Config) if is_dataclass(item.type)}
    return {
        prefix + name
        for prefix, section in sections.items()
        for name, kind in get_type_hints(section).items()
        if kind in (str, str | None, Any)
    }


def recipe_entries(corpus: CorpusConfig) -> dict[str, Any]:
    default = CorpusConfig()
    return {
        f"corpus.{name}": getattr(corpus, name)
        for name, mark in marked(corpus, InRecipe)
        if mark.at_default or getattr(corpus, name) != getattr(default, name)
    }
