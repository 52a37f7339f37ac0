"""Which keys each command reads, and what to say of a key that it does not."""

import difflib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator

from pipeline.cli.commands import COMMANDS
from pipeline.config import Config, flatten
from pipeline.errors import ConfigError

DEFAULTS = flatten(Config())
# What other tools call our keys.
_ALIASES = {
    **dict.fromkeys(("out", "output", "output_dir", "out_dir", "output.path", "output.folder"), "output.dir"),
    **dict.fromkeys(("input", "data", "data_dir", "corpus.dir", "corpus.files"), "corpus.path"),
    **dict.fromkeys(("text", "field", "text_key", "text_column"), "corpus.text_field"),
    **dict.fromkeys(("seq_len", "seq_length", "max_length"), "pack.length"),
    **dict.fromkeys(("model", "tokenizer.name", "tokenizer.dir"), "tokenizer.path"),
    **dict.fromkeys(("num_proc", "num_workers", "jobs", "threads"), "workers"),
    "pack.path": "pack.dir",
    "export.path": "export.dir",
}
# A key that a command does not read, and the one that does there what the user is likely to want.
_INSTEAD = {
    "pack.seed": "mix.seed",
    "corpus.include": "mix.sources.NAME.include",
    "corpus.exclude": "mix.sources.NAME.include",
    "corpus.path": "output.dir",
    "pack.dir": "export.dir",
    "export.dir": "pack.dir",
}


# Keys that take effect only beside another, and the words for that other.
_NEEDS: list[tuple[tuple[str, ...], Callable[[Config], object], str]] = [
    (("executor.",), lambda c: c.executor.name != "local", "without executor=slurm or executor=ray"),
    (("executor.address",), lambda c: c.executor.name != "slurm", "with executor=slurm"),
    (
        tuple(f"executor.{key}" for key in "tasks partition account time cpus sbatch log_dir wait".split()),  # noqa: SIM905
        lambda c: c.executor.name != "ray",
        "with executor=ray",
    ),
    (("tokenizer.preset", "tokenizer="), lambda c: not c.tokenizer.path, "beside tokenizer.path"),
    (
        ("tokenizer.revision",),
        lambda c: c.tokenizer.path and not os.path.exists(c.tokenizer.path),
        "unless tokenizer.path is a Hub id",
    ),
    (
        ("train.sample_mb", "train.seed"),
        lambda c: c.tokenizer.vocabulary == "train" or not (c.tokenizer.path or c.tokenizer.vocabulary),
        "without a preset or tokenizer.vocabulary=train",
    ),
    (("chat.", "corpus.tools_field"), lambda c: c.corpus.is_chat, "without conversations or preference pairs"),
    (("select.url_field",), lambda c: c.select.blocked_domains, "without select.blocked_domains"),
    (("select.dedup_by",), lambda c: c.select.dedup_mode != "off", "without select.dedup"),
    (
        ("corpus.text_field", "corpus.text_template", "encode.bos", "encode.eos"),
        lambda c: c.corpus.messages_field is None,
        "beside corpus.messages_field, since the chat template lays out the rows",
    ),
    (("gates.",), lambda c: c.task.index is None, "beside task.index: give it to the run that publishes"),
    (("pack.pad_id",), lambda c: c.pack.pad, "without pack.pad=true"),
    (("pack.fim_spm_rate", "pack.fim_tokens"), lambda c: c.pack.fim_rate, "without pack.fim_rate"),
    (("pack.seed",), lambda c: c.pack.shuffle or c.pack.fim_rate, "with pack.shuffle=false"),
    (("pack.too_long",), lambda c: c.pack.strategy in ("auto", "best_fit"), "without pack.strategy=best_fit"),
    (("pack.length",), lambda c: c.pack.strategy != "none", "with pack.strategy=none: see select.max_tokens"),
    (
        ("select.split_seed", "select.split_by"),
        lambda c: c.select.validation_fraction,
        "without select.validation_fraction",
    ),
    (("select.similarity",), lambda c: c.select.dedup == "near", "without select.dedup=near"),
    (("select.benchmark_fields", "select.overlap_words"), lambda c: c.select.benchmarks, "without select.benchmarks"),
    (("show.split",), lambda c: c.show.index is not None, "without show.index"),
    (
        ("show.id", "show.source", "show.row", "show.text", "show.token", "show.limit"),
        lambda c: c.show.index is None,
        "beside show.index, which chooses a packed row",
    ),
    (("mix.max_epochs", "mix.seed"), lambda c: c.mix.sources or c.mix.tokens, "without mix.sources or mix.tokens"),
]
# In a sweep, these change how a result is made, and not the result.
_SAME_RESULT = ("workers", "format", "task.", "executor.", "gates.", "validate.", "encode.engine", "output.rebuild")


def idle_keys(command: str, given: list[str], config: Config) -> Iterator[str]:
    """A warning for the keys on the command line that have no effect. A choice from a group ends with `=`."""
    reads = COMMANDS[command].reads
    idle = defaultdict(list)
    for key in dict.fromkeys(given):
        name = key.removesuffix("=")
        if not reads(key.replace("=", ".")):
            other = _INSTEAD.get(name, "")
            readers = ", ".join(n for n, c in COMMANDS.items() if c.reads(key.replace("=", ".")))
            idle[f"on `{command}`"].append(f"{name} (see {other})" if reads(other) else f"{name} (it is for {readers})")
        elif config.mix.sources and reads("mix.tokens") and key in ("output.dir", "snapshot"):
            idle["beside mix.sources, where each source has a dir and a snapshot"].append(name)
        elif command == "select" and not config.select.dir and key.startswith(("executor", "task.")):
            idle["without select.dir, in which the tasks meet"].append(name)
        elif command == "show" and key == ("pack.dir" if config.show.index is None else "snapshot"):
            idle["without show.index" if key == "pack.dir" else "beside show.index"].append(name)
        elif key != "executor.name":
            for keys, applies, when in _NEEDS:
                if (key in keys or key.startswith(tuple(k for k in keys if k[-1] == "."))) and not applies(config):
                    idle[when].append(name)
    return (f"no effect {when}: {'; '.join(keys)}" for when, keys in idle.items())


def check_sweep(command: str, configs: list[Config]) -> None:
    """Jobs that differ in their result would each replace, or be refused by, the one before."""
    about = COMMANDS[command]
    first: dict[str, dict[str, object]] = {}
    if not about.writes:
        return
    for config in configs:
        values = flatten(config)
        folder = values.pop(about.writes)
        decisive = {
            key: value for key, value in values.items() if about.reads(key) and not key.startswith(_SAME_RESULT)
        }
        other = first.setdefault(os.path.realpath(folder), decisive) if folder else decisive
        if differing := [key for key in decisive if decisive[key] != other[key]]:
            raise ConfigError(
                f"Several jobs of this sweep would write to {folder}.",
                f"Give each its own folder: '{about.writes}={folder}/${{{differing[0]}}}' "
                f"or '{about.writes}={folder}/${{hydra:job.num}}'",
            )


def unknown_key(key: str) -> ConfigError:
    if key in DEFAULTS:
        section, _, name = key.partition(".")
        return ConfigError(f"A config file cannot have the dotted key {key}.", f"Nest it: `{section}: {{{name}: ...}}`")
    meant = _meant(key)
    guess = f"Did you mean {meant}? " if meant else ""
    return ConfigError(f"There is no key {key}.", f"{guess}`tokenmill --cfg job` lists them all.")


def _meant(key: str) -> str | None:
    """Another tool's name for a key, a key in the wrong section, or a slip of a letter or two. Never a wild guess."""
    section, _, name = key.rpartition(".")
    if alias := _ALIASES.get(key) or _ALIASES.get(name):
        return alias
    same_name = [known for known in DEFAULTS if known.rpartition(".")[2] == name]
    if len(same_name) == 1:
        return same_name[0]
    sections = [known.rpartition(".")[0] for known in same_name or DEFAULTS]
    for near in difflib.get_close_matches(section, sections, n=1, cutoff=0.8):
        own = {known.rpartition(".")[2]: known for known in DEFAULTS if known.rpartition(".")[0] == near}
        return next((own[found] for found in difflib.get_close_matches(name, own, n=1, cutoff=0.82)), None)
    return None
