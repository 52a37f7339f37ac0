"""Every key, with its type and default. Hydra uses these classes as its schema.

`docs/configuration.md` explains each key.
"""

import os
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries conf/ inside the package; a checkout has it beside the package.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# Marks a folder as ours: safe to write into, and not part of a corpus that it lies in.
MARKER = "tokenmill.json"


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
    vocab_size: int | None = None
    sample_mb: float = 64
    seed: int = 0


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
    format: str = "auto"
    encoding: str = "utf-8"
    records_field: str | None = None
    text_field: Any = "text"  # a string or a list of them
    text_template: str | None = None
    pair_field: str | None = None
    messages_field: str | None = None
    completion_field: str | None = None
    tools_field: str = "tools"
    id_field: str = "id"
    keep_fields: list[str] = field(default_factory=list)
    blocklist: str | None = None
    restore_purged: bool = False
    delimiter: str | None = None
    quoted: bool = True
    text_unit: str = "file"
    separator: str | None = None
    newlines: str = "keep"
    max_bad_fraction: float = 0.001
    max_record_mb: float = 64
    max_removed_fraction: float = 0.5
    split_mb: float = 24

    @property
    def max_record_bytes(self) -> int:
        return int(self.max_record_mb * 1e6)

    @property
    def is_chat(self) -> bool:
        return self.messages_field is not None or self.completion_field is not None

    def paths(self) -> list[str]:
        given = self.path if isinstance(self.path, list) else [self.path]
        return [str(path) for path in given if path not in (None, "")]


@dataclass(kw_only=True)
class EncodeConfig(_Section):
    bos: bool | str = "auto"
    eos: bool | str = "auto"
    bos_token: str | None = None
    eos_token: str | None = None
    special_tokens: str = "text"
    engine: str = "auto"


@dataclass(kw_only=True)
class ChatConfig(_Section):
    template: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    train_on: str = "assistant"
    date: str | None = None


@dataclass(kw_only=True)
class OutputConfig(_Section):
    dir: str | None = None
    rebuild: bool = False
    dtype: str = "auto"
    part_mb: float = 256


@dataclass(kw_only=True)
class GatesConfig(_Section):
    max_unk_rate: float | None = None
    max_special_literals: int | None = None
    max_whitespace_share: float | None = None
    max_drift: float | None = None


@dataclass(kw_only=True)
class ExecutorConfig(_Section):
    name: str = "local"
    tasks: int = 16
    concurrency: int | None = None
    partition: str | None = None
    account: str | None = None
    time: str = "04:00:00"
    cpus: int | None = None
    memory: str | None = None
    sbatch: dict[str, str] = field(default_factory=dict)
    log_dir: str | None = None
    wait: bool = True


@dataclass(kw_only=True)
class TaskConfig(_Section):
    index: int | None = None
    count: int | None = None


@dataclass(kw_only=True)
class GcConfig(_Section):
    keep: int = 3
    dry_run: bool = False


@dataclass(kw_only=True)
class PurgeConfig(_Section):
    dry_run: bool = False
    drop_pinned: bool = False


@dataclass(kw_only=True)
class ShowConfig(_Section):
    id: str | None = None
    source: str | None = None
    row: int | None = None
    text: str | None = None
    token: str | None = None
    limit: int = 10
    index: int | None = None
    split: str = "train"


@dataclass(kw_only=True)
class SelectConfig(_Section):
    min_tokens: int | None = None
    max_tokens: int | None = None
    validation_fraction: float | None = None
    split_seed: int | None = None
    split_by: str = "ids"
    benchmarks: list[str] = field(default_factory=list)
    benchmark_fields: list[str] = field(default_factory=list)
    overlap_words: int = 13
    dedup: str = "off"
    similarity: float = 0.8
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
    weight: float | None = None
    epochs: float | None = None


@dataclass(kw_only=True)
class MixConfig(_Section):
    sources: dict[str, MixSource] = field(default_factory=dict)
    tokens: Any = None  # a number, or a string such as 2B
    max_epochs: float = 4
    seed: int = 0


@dataclass(kw_only=True)
class PackConfig(_Section):
    dir: str | None = None
    length: int = 2048
    strategy: str = "concat"
    drop_last: bool = False
    pad: bool = False
    pad_id: int | None = None
    shuffle: bool = True
    seed: int = 0
    validation_fraction: float = 0.0
    split_seed: int = 0
    fim_rate: float = 0.0
    fim_spm_rate: float = 0.5
    fim_tokens: list[str] = field(default_factory=list)


@dataclass(kw_only=True)
class ExportConfig(_Section):
    dir: str | None = None
    name: str = "corpus"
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
    workers: int | None = None
    snapshot: int | None = None
    format: str = "text"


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
        prefix + item.name
        for prefix, section in sections.items()
        for item in fields(section)
        if item.type in (str, str | None, Any)
    }
