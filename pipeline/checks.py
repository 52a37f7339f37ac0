"""Refuse values of keys that have the right type and still make no sense."""

import codecs
import re
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from numbers import Real

from pipeline.config import Config, CorpusConfig, MixConfig, MixSource, flatten
from pipeline.errors import ConfigError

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
    "show.row": (0, 2**62),
    "show.limit": (1, _ANY),
    "show.index": (0, _ANY),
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
    "select.overlap_words": (3, 200),
    "select.similarity": (0.1, 1),
    "mix.max_epochs": (0.000001, 10**6),
    "mix.seed": (0, 2**63),
    "workers": (1, _ANY),
    "snapshot": (1, _ANY),
}


def check(config: Config) -> None:
    for item in fields(Config):
        if is_dataclass(item.type) and not is_dataclass(getattr(config, item.name)):
            raise ConfigError(f"Config.{item.name} is not a section.", f"Give a {getattr(item.type, '__name__', '')}.")
    values = flatten(config)
    for key, choices in _CHOICES.items():
        check_choice(key, values[key], choices)
    check_choice("select.dedup", config.select.dedup_mode, ("off", "exact", "near"))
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
