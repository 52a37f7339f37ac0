"""Sort the words of a command line into the command, Hydra's flags, and overrides of keys.

    tokenmill pack --config-name nightly executor=slurm pack.length=4096
              |    |                     |              a key with its value
              |    a flag of Hydra's     a choice from a config group
              the command

A *config group* is a folder in `conf/`, and choosing from it loads one of its YAML files. The words may come in any
order. Mistakes are refused here, where we can say more about them than Hydra would.
"""

import difflib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.cli.config_files import CONFIG_GROUPS, check_group_choice, group_choice_as_overrides, locate_config_file
from pipeline.cli.keys import unknown_key
from pipeline.cli.overrides import hydra_value, list_of_paths, split_items, takes_list, unquote
from pipeline.config import COMMANDS, KEYS, find_key
from pipeline.config.checks import section_of_entries
from pipeline.config.commands import DEFAULT_COMMAND
from pipeline.errors import ConfigError

_FLAGS_WITH_VALUE = "--cfg -c --package -p --config-dir -cd --config-name -cn --config-path -cp".split()  # noqa: SIM905
# A word that starts with one of these makes Hydra read the user's own YAML files.
_USER_CONFIG_PREFIXES = ("--config-", "-cd", "-cn", "-cp", "hydra.searchpath")
_ASSIGNMENT = re.compile(r"(\+{0,2})([\w.@/-]+)=(.*)", re.DOTALL)


@dataclass
class Arguments:
    """A command line, ready for Hydra."""

    command: str = DEFAULT_COMMAND
    flags: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    multirun: bool = False
    # The keys and config groups of ours that the user named, for the warnings about those without effect.
    keys: list[str] = field(default_factory=list)


class _Assignment(NamedTuple):
    """A word of the form `key=value`."""

    prefix: str  # Hydra's "+" adds a key that the config lacks, and "++" adds or replaces it
    name: str
    value: str


class _Words(NamedTuple):
    flags: list[str]
    assignments: list[_Assignment]
    plain: list[str]


def parse_arguments(words: list[str]) -> Arguments:
    """Turn the words after `tokenmill` into what Hydra needs, or raise `ConfigError`."""
    flags, assignments, plain = _sort_words(words)
    arguments = Arguments(multirun="-m" in words or "--multirun" in words)
    if plain:
        arguments.command = _known_command(plain.pop(0))
    has_user_config = any(word.startswith(_USER_CONFIG_PREFIXES) for word in words)

    for assignment in assignments:
        if assignment.name in CONFIG_GROUPS:
            _add_group_choice(arguments, assignment, has_user_config)
        else:
            _add_key(arguments, assignment, has_user_config)
    # An entry such as `mix.sources.web` must exist before its keys are set, so these overrides go first.
    arguments.overrides[:0] = _create_named_sections(arguments.keys)
    arguments.flags = locate_config_file(flags)
    _refuse_repeated_lists(assignments)

    # Only `compare` takes further plain words. They are the outputs to compare.
    if plain and arguments.command != "compare":
        raise ConfigError(
            f"{plain[0]} is not of the form key=value.", "Quote a value that has spaces. See `tokenmill --help`."
        )
    if plain:
        arguments.overrides.append(f"compare.dirs={list_of_paths(plain)}")
    return arguments


def _sort_words(words: list[str]) -> _Words:
    found = _Words(flags=[], assignments=[], plain=[])
    remaining = iter(words)
    for word in remaining:
        if word.startswith("-"):
            _refuse_key_as_flag(word)
            found.flags.append(word)
            # Hydra's `--info` may have a value, such as `defaults` or `defaults-tree`, which is not a command.
            is_info_with_value = word in ("--info", "-i") and "defaults" in "".join(words)
            if word in _FLAGS_WITH_VALUE or is_info_with_value:
                found.flags.append(next(remaining, ""))
        elif match := _ASSIGNMENT.fullmatch(word):
            found.assignments.append(_Assignment(*match.groups()))
        else:
            found.plain.append(word)
    return found


def _refuse_key_as_flag(flag: str) -> None:
    name = flag.removeprefix("--").partition("=")[0]
    if name in KEYS or name in CONFIG_GROUPS:
        raise ConfigError(f"There is no flag --{name}.", f"Write it as {name}=VALUE.")
    if flag == "--dry-run":
        raise ConfigError("There is no flag --dry-run.", "Write purge.dry_run=true or gc.dry_run=true, or use `plan`.")


def _known_command(word: str) -> str:
    if word in COMMANDS:
        return word
    similar = difflib.get_close_matches(word, COMMANDS, n=1, cutoff=0.65)
    hint = f"Did you mean {similar[0]}? " if similar else ""
    raise ConfigError(f"There is no command {word}.", f"{hint}See `tokenmill --help`.")


def _add_group_choice(arguments: Arguments, assignment: _Assignment, has_user_config: bool) -> None:
    """Add a word such as `executor=slurm`."""
    prefix, group, typed = assignment
    arguments.keys.append(group)
    choices = [unquote(choice) for choice in (split_items(typed) if arguments.multirun else [typed])]
    if not has_user_config:
        for choice in choices:
            check_group_choice(group, choice)
    elif overrides := group_choice_as_overrides(group, choices):
        # They go first, so that the single keys on the command line outrank them.
        arguments.overrides[:0] = overrides
        return
    arguments.overrides.append(f"{prefix}{group}={','.join(choices)}")


def _add_key(arguments: Arguments, assignment: _Assignment, has_user_config: bool) -> None:
    """Add a word such as `pack.length=4096`."""
    prefix, name, typed = assignment
    key = find_key(name)
    if key is None:
        may_be_users_group = has_user_config and "." not in name
        if not name.startswith(("hydra.", "hydra/")) and not may_be_users_group:
            raise unknown_key(name, arguments.command)
        arguments.overrides.append(f"{prefix}{name}={typed}")
        return

    # Neither an entry of a dict nor a key that the user's file leaves out is in the config yet.
    if has_user_config or name not in KEYS:
        prefix = "++"
    arguments.keys.append(name)
    arguments.overrides.append(f"{prefix}{name}={hydra_value(key, typed, is_sweep=arguments.multirun)}")


def _create_named_sections(given_keys: list[str]) -> list[str]:
    """Return overrides such as `++mix.sources={web:{}}`, which create the entries that the given keys lead into.

    OmegaConf gives a new entry of a dict its type and its defaults when it is merged in like this. It does not when
    `mix.sources.web.dir` is simply assigned.
    """
    overrides = []
    for name, key in KEYS.items():
        if not section_of_entries(key.type):
            continue
        below = [given.removeprefix(f"{name}.") for given in given_keys if given.startswith(f"{name}.")]
        entry_names = dict.fromkeys(path.partition(".")[0] for path in below)
        if entry_names:
            entries = ",".join(entry_name + ":{}" for entry_name in entry_names)
            overrides.append(f"++{name}={{{entries}}}")
    return overrides


def _refuse_repeated_lists(assignments: list[_Assignment]) -> None:
    """Hydra keeps only the last value of a key, whereas a user who gives two paths or patterns means both."""
    values = defaultdict(set)
    for assignment in assignments:
        values[assignment.name].add(assignment.value)
    for name, distinct_values in values.items():
        key = find_key(name)
        if key is None or len(distinct_values) == 1:
            continue
        if key.declared.if_repeated or key.declared.one_or_many or takes_list(key):
            remedy = key.declared.if_repeated or f"For several, write {name}=[a,b]."
            raise ConfigError(f"{name} is given twice, and only the last would count.", remedy)
