"""Refuse values of keys that have the right type and still make no sense."""

import codecs
import math
import re
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from numbers import Real

from pipeline.config import Config, CorpusConfig, MixConfig, MixSource, MixStage
from pipeline.config.marks import Between, OneOf, marked
from pipeline.errors import ConfigError, redact


def check(config: Config) -> None:
    for item in fields(Config):
        if is_dataclass(item.type) and not is_dataclass(getattr(config, item.name)):
            raise ConfigError(f"Config.{item.name} is not a section.", f"Give a {getattr(item.type, '__name__', '')}.")
    _check_values(config)
    check_choice("select.dedup", config.select.dedup_mode, ("off", "exact", "near"))
    check_framing_choice("encode.bos", config.encode.bos)
    check_framing_choice("encode.eos", config.encode.eos)
    index = config.task.index
    count = config.task.count
    if (index, count) != (None, None) and (index is None or count is None or not 0 <= index < count):
        raise ConfigError(
            f"task.index={index} with task.count={count} names no share of the work.",
            "Give both, and number the tasks from 0 to task.count - 1.",
        )
    if index is not None and config.executor.name != "local":
        raise ConfigError("task.index is for your own scheduler.", f"Drop it, or drop executor={config.executor.name}.")
    if config.executor.name == "slurm":
        _refuse_secrets(
            [
                *config.corpus.paths(),
                config.corpus.blocklist or "",
                *config.select.benchmarks,
                config.select.blocked_domains or "",
            ]
        )
    _check_corpus(config.corpus)
    _check_mix(config.mix)
    _check_stages(config.mix)
    token_count(config.export.part_tokens, "export.part_tokens")
    try:
        date.fromisoformat(config.chat.date or "2000-01-01")
    except ValueError:
        raise ConfigError(f"chat.date={config.chat.date} is not a date.", "Write it as 2026-07-31.") from None
    if (config.select.min_tokens or 0) > (config.select.max_tokens or math.inf):
        raise ConfigError("select.min_tokens is more than select.max_tokens.", "No document would be left.")


def _refuse_secrets(paths: list[str]) -> None:
    if secret := [path for path in paths if redact(str(path)) != str(path)]:
        raise ConfigError(
            f"{secret[0]} carries a password or a signature, which a submission would store on disk.",
            "Use task.index and task.count in an sbatch script of your own, or credentials from the environment.",
        )


def _check_values(section: object, prefix: str = "") -> None:
    for name, choices in marked(section, OneOf):
        given = getattr(section, name)
        if given is not None or getattr(type(section), name) is not None:
            for choice in given if isinstance(given, list) else [given]:
                check_choice(prefix + name, choice, choices.names)
    for name, limits in marked(section, Between):
        value = getattr(section, name)
        if value is not None and not (isinstance(value, Real) and limits.hold(float(value))):
            raise ConfigError(f"{prefix}{name}={value!r} is out of range.", f"It must be {limits}.")
    for name, value in vars(section).items():
        if is_dataclass(value):
            _check_values(value, f"{prefix}{name}.")


def _check_mix(mix: MixConfig) -> None:
    token_count(mix.tokens)
    has_weights = any(getattr(source, "weight", None) is not None for source in mix.sources.values())
    for name, source in mix.sources.items():
        key = f"mix.sources.{name}"
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ConfigError(f"{key} cannot name a split.", "Use only letters, digits and underscores.")
        if not isinstance(source, MixSource):
            raise ConfigError(f"{key} is not a section.", "Give a MixSource.")
        if source.weight is not None and source.epochs is not None:
            raise ConfigError(f"{key} has both a weight and epochs.", "Give one of them.")
        if source.weight is None and source.epochs is None and has_weights:
            raise ConfigError(
                f"{key} has no weight, and other sources have one.",
                f"Set {key}.weight, or take it whole with epochs=1.",
            )
        _check_values(source, f"{key}.")


def _check_stages(mix: MixConfig) -> None:
    is_weighted = mix.tokens is not None or any((s.weight, s.epochs) != (None, None) for s in mix.sources.values())
    if mix.stages and is_weighted:
        raise ConfigError(
            "With mix.stages, each stage has its own tokens and weights.",
            "Drop mix.tokens, and the weight and the epochs of each source.",
        )
    for name, stage in mix.stages.items():
        key = f"mix.stages.{name}"
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise ConfigError(f"{key} cannot name a split.", "Use only letters, digits and underscores.")
        if not isinstance(stage, MixStage) or token_count(stage.tokens, f"{key}.tokens") is None:
            raise ConfigError(f"{key} has no tokens.", "Write it as {tokens: 2B, weights: {web: 80, code: 20}}.")
        if unknown := sorted(stage.weights.keys() - mix.sources.keys()):
            raise ConfigError(
                f"{key}.weights names no source: {unknown[0]}.", "Add it to mix.sources, or mend the name."
            )
        if not any(stage.weights.values()) or not all(map(Between(0).hold, stage.weights.values())):
            raise ConfigError(f"{key}.weights gives no shares.", "Give weights of at least 0, and one above.")
        _check_values(stage, f"{key}.")


def token_count(budget: object, key: str = "mix.tokens") -> int | None:
    if budget is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([kmbgt]?)", re.sub("[_,]", "", str(budget).lower()), re.ASCII)
    count = int(Decimal(found[1]) * 1000 ** {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}[found[2]]) if found else 0
    if count < 1:
        raise ConfigError(f"{key}={budget} is not a number of tokens.", "Write it as 250000, 500M or 1.5B.")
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
    if (corpus.chosen_field is None) != (corpus.rejected_field is None):
        raise ConfigError("A preference pair needs corpus.chosen_field and corpus.rejected_field.", "Give both.")
    if idle := sorted(corpus.mask_with.keys() - set(corpus.mask)):
        raise ConfigError(f"corpus.mask_with.{idle[0]} is for a kind that is not masked.", "Add it to corpus.mask.")
    shapes = ("pair_field", "messages_field", "completion_field", "chosen_field")
    if len(given := [key for key in shapes if getattr(corpus, key)]) > 1:
        raise ConfigError(f"Both corpus.{given[0]} and corpus.{given[1]} are set.", "Give one of them.")
    if corpus.paths() and corpus.dataset:
        raise ConfigError("Both corpus.path and corpus.dataset are set.", "Give one of them.")


def required(value: str | None, key: str) -> str:
    if not value:
        raise ConfigError(f"{key} is not set.", f"Add {key}=FOLDER.")
    return value
