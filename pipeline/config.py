"""Every key, with its type and default. Hydra uses these classes as its schema.

`docs/configuration.md` explains each key.
"""

import codecs
import os
import re
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import date
from decimal import Decimal
from numbers import Real
from pathlib import Path
from typing import Any

from pipeline.errors import ConfigError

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
class SelectConfig(_Section):
    min_tokens: int | None = None
    max_tokens: int | None = None
    validation_fraction: float | None = None
    split_seed: int | None = None
    split_by: str = "ids"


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


_CHOICES: dict[str, tuple[object, ...]] = {
    "corpus.text_unit": ("file", "line"),
    "corpus.newlines": ("keep", "lf"),
    "encode.special_tokens": ("text", "match"),
    "encode.engine": ("auto", "tokenizers", "gigatoken"),
    "chat.train_on": ("assistant", "last", "all"),
    "output.dtype": ("auto", "uint16", "uint32"),
    "pack.strategy": ("concat", "best_fit", "none"),
    "format": ("text", "json"),
}
_ANY = float("inf")
_RANGES: dict[str, tuple[float, float]] = {
    "train.vocab_size": (1, 2**24),
    "train.sample_mb": (0.001, _ANY),
    "train.seed": (0, 2**63),
    "corpus.max_bad_fraction": (0, 1),
    "corpus.max_record_mb": (0.0001, 1024),
    "corpus.max_removed_fraction": (0, 1),
    "corpus.split_mb": (0, 10**9),
    "output.part_mb": (0.0001, _ANY),
    "gates.max_unk_rate": (0, 1),
    "gates.max_special_literals": (0, _ANY),
    "gates.max_whitespace_share": (0, 1),
    "gates.max_drift": (0, _ANY),
    "executor.tasks": (1, _ANY),
    "executor.concurrency": (1, _ANY),
    "executor.cpus": (1, _ANY),
    "task.count": (1, _ANY),
    "gc.keep": (1, _ANY),
    "pack.length": (1, 2**24),
    "pack.pad_id": (0, _ANY),
    "pack.seed": (0, 2**63),
    "pack.split_seed": (0, 2**63),
    "pack.validation_fraction": (0, 0.999),
    "pack.fim_rate": (0, 1),
    "pack.fim_spm_rate": (0, 1),
    "select.min_tokens": (0, _ANY),
    "select.max_tokens": (1, _ANY),
    "select.validation_fraction": (0, 0.999),
    "select.split_seed": (0, 2**63),
    "mix.max_epochs": (0.000001, 10**6),
    "mix.seed": (0, 2**63),
    "workers": (1, _ANY),
    "snapshot": (1, _ANY),
}


def check(config: Config) -> None:
    """Refuse values that have the right type and still make no sense."""
    for item in fields(Config):
        if is_dataclass(item.type) and not is_dataclass(getattr(config, item.name)):
            raise ConfigError(f"Config.{item.name} is not a section.", f"Give a {getattr(item.type, '__name__', '')}.")
    values = flatten(config)
    for key, choices in _CHOICES.items():
        check_choice(key, values[key], choices)
    for key in ("encode.bos", "encode.eos"):
        check_framing_choice(key, values[key])
    for key, (low, high) in _RANGES.items():
        if values[key] is not None and not (isinstance(values[key], Real) and low <= values[key] <= high):
            bounds = f"at least {low}" if high == _ANY else f"from {low} to {high:,}"
            raise ConfigError(f"{key}={values[key]!r} is out of range.", f"It must be {bounds}.")
    index, count = config.task.index, config.task.count
    if (index, count) != (None, None) and (index is None or count is None or not 0 <= index < count):
        raise ConfigError(
            f"task.index={index} with task.count={count} names no share of the work.",
            "Give both, and number the tasks from 0 to task.count - 1.",
        )
    if index is not None and config.executor.name != "local":
        raise ConfigError("task.index is for your own scheduler.", "Drop it, or drop executor=slurm.")
    _check_corpus(config.corpus)
    _check_mix(config.mix)
    try:
        date.fromisoformat(config.chat.date or "2000-01-01")
    except ValueError:
        raise ConfigError(f"chat.date={config.chat.date} is not a date.", "Write it as 2026-07-31.") from None
    if (config.select.min_tokens or 0) > (config.select.max_tokens or _ANY):
        raise ConfigError("select.min_tokens is more than select.max_tokens.", "No document would be left.")


def _check_mix(mix: MixConfig) -> None:
    token_count(mix.tokens)
    for name, source in mix.sources.items():
        key = f"mix.sources.{name}"
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ConfigError(f"{key} cannot name a split.", "Use only letters, digits and underscores.")
        if not isinstance(source, MixSource):
            raise ConfigError(f"{key} is not a section.", "Give a MixSource.")
        if source.weight is not None and source.epochs is not None:
            raise ConfigError(f"{key} has both a weight and epochs.", "Give one of them.")
        for field_name, value in (("weight", source.weight), ("epochs", source.epochs)):
            if value is not None and not (isinstance(value, Real) and 0 <= value < _ANY):
                raise ConfigError(f"{key}.{field_name}={value!r} is out of range.", "It must be at least 0.")


def token_count(budget: object) -> int | None:
    if budget is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([kmbgt]?)", re.sub("[_,]", "", str(budget).lower()), re.ASCII)
    count = int(Decimal(found[1]) * 1000 ** {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}[found[2]]) if found else 0
    if count < 1:
        raise ConfigError(f"mix.tokens={budget} is not a number of tokens.", "Write it as 250000, 500M or 1.5B.")
    return count


def check_choice(key: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        names = ", ".join(str(choice).lower() for choice in choices)
        raise ConfigError(f"{key}={value} is not valid.", f"Choose one of: {names}.")


def check_framing_choice(key: str, value: object) -> None:
    if value not in ("auto", True, False):
        raise ConfigError(
            f"{key}={value} is not valid.", f"Choose one of: auto, true, false. To name the token, set {key}_token."
        )


def _check_corpus(corpus: CorpusConfig) -> None:
    try:
        codecs.lookup(corpus.encoding)
        "".encode(corpus.encoding)  # codecs such as base64 are found, and are not for text
    except LookupError:
        raise ConfigError(
            f"corpus.encoding={corpus.encoding} is not a known text encoding.",
            "Use a Python codec name, such as utf-8, utf-16 or latin-1.",
        ) from None
    if corpus.delimiter is not None and (len(corpus.delimiter) != 1 or corpus.delimiter in '"\r\n'):
        raise ConfigError(
            f"corpus.delimiter={corpus.delimiter!r} is not valid.", "Give one character; a tab is $'\\t' in bash."
        )
    if corpus.separator is not None and (corpus.text_unit == "line" or re.search(r"\n|\\n", corpus.separator)):
        raise ConfigError(
            "corpus.separator is the content of the one line that stands between two documents.",
            "Give it with no line end, and without corpus.text_unit=line. Leave it empty for a blank line.",
        )
    if (corpus.config or corpus.revision) and not corpus.dataset:
        raise ConfigError("corpus.config and corpus.revision choose within corpus.dataset.", "Set that, or drop them.")
    names = corpus.text_field if isinstance(corpus.text_field, list) else [corpus.text_field]
    if not names or not all(isinstance(name, str | int) for name in names):
        raise ConfigError(
            f"corpus.text_field={corpus.text_field} names no field.", "Give a name, or [a,list] of names."
        )
    if corpus.text_template is not None and corpus.text_field != "text":
        raise ConfigError("Both corpus.text_field and corpus.text_template are set.", "Give one of them.")
    if len(given := [key for key in ("pair_field", "messages_field", "completion_field") if getattr(corpus, key)]) > 1:
        raise ConfigError(f"Both corpus.{given[0]} and corpus.{given[1]} are set.", "Give one of them.")
    if corpus.paths() and corpus.dataset:
        raise ConfigError("Both corpus.path and corpus.dataset are set.", "Give one of them.")


def required(value: str | None, key: str) -> str:
    if not value:
        raise ConfigError(f"{key} is not set.", f"Add {key}=FOLDER.")
    return value
