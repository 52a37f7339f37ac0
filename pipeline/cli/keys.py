"""Tell the user about keys that will not do what they expect.

- A key that exists and has no effect gets a warning. It is no error, so that one set of keys can serve every command.
- A sweep whose jobs would overwrite each other is refused.
- A key that does not exist is an error, with a suggestion if there is a convincing one.

All three follow from the keys' declarations in `pipeline.config`.
"""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterable

from pipeline.cli.config_files import CONFIG_GROUPS
from pipeline.config import COMMANDS, KEYS, Config, find_key, flatten
from pipeline.config.catalog import Key
from pipeline.config.commands import command_names
from pipeline.errors import ConfigError


def idle_keys(command: str, given: list[str], config: Config) -> list[str]:
    """Return warnings about those of the `given` keys that have no effect, with one warning for each reason."""
    names_by_reason = defaultdict(list)
    for name in dict.fromkeys(given):
        key = find_key(CONFIG_GROUPS.get(name, name))
        assert key is not None, "an unknown key is refused when the command line is parsed"
        if command not in key.commands:
            names_by_reason[f"on `{command}`"].append(f"{name} ({_hint_for_unread(key, command)})")
        elif reason := _reason_for_no_effect(key, command, config):
            names_by_reason[reason].append(name)

    warnings = []
    for reason, names in names_by_reason.items():
        subject = "This key has" if len(names) == 1 else "These keys have"
        warnings.append(f"{subject} no effect {reason}: {'; '.join(names)}")
    return warnings


def _hint_for_unread(key: Key, command: str) -> str:
    alternative = find_key(key.declared.alternative or "")
    if alternative and command in alternative.commands:
        return f"see {alternative.name}"
    return f"it is for {', '.join(key.commands)}"


def _reason_for_no_effect(key: Key, command: str, config: Config) -> str | None:
    for case in key.declared.no_effect:
        is_for_command = case.commands is None or command in command_names(case.commands)
        if is_for_command and case.when(config):
            return case.reason
    return None


def check_sweep(command: str, configs: list[Config]) -> None:
    """Refuse a sweep in which jobs with different results write to one folder.

    Each of those jobs would replace the result of the one before it, or be refused because of it.
    """
    folder_key = COMMANDS[command].writes
    if not folder_key:
        return
    deciding_keys = [name for name, key in KEYS.items() if command in key.commands and key.declared.changes_result]
    deciding_keys.remove(folder_key)

    first_job_in: dict[str, dict[str, object]] = {}
    for config in configs:
        values = flatten(config)
        folder = values[folder_key]
        if not folder:
            continue
        first_values = first_job_in.setdefault(os.path.realpath(folder), values)
        for name in deciding_keys:
            if values[name] != first_values[name]:
                raise ConfigError(
                    f"Several jobs of this sweep would write to {folder}.",
                    f"Give each its own folder: '{folder_key}={folder}/${{{name}}}' "
                    f"or '{folder_key}={folder}/${{hydra:job.num}}'",
                )


def unknown_key(name: str, command: str | None = None) -> ConfigError:
    """Return the error for a key that does not exist. `command` is the one that it was given to, if that is known."""
    if name in KEYS:
        # It is a key after all, so it comes from a YAML file, in which `pack.length:` is one name with a dot.
        section, _, field_name = name.partition(".")
        return ConfigError(
            f"A config file cannot have the dotted key {name}.", f"Nest it: `{section}: {{{field_name}: ...}}`"
        )
    for key in KEYS.values():
        if name.startswith(f"{key.name}.") and key.entry_keys():
            field_names = ", ".join(_last_part(entry_key.name) for entry_key in key.entry_keys())
            return ConfigError(f"There is no key {name}.", f"Each entry of {key.name} has the keys {field_names}.")

    suggestion = _suggest_key(name, command)
    hint = f"Did you mean {suggestion}? " if suggestion else ""
    return ConfigError(f"There is no key {name}.", f"{hint}`tokenmill {command or 'COMMAND'} --help` lists the keys.")


def _suggest_key(name: str, command: str | None) -> str | None:
    """Return the key that the user probably meant. A wrong suggestion is worse than none, so this is cautious."""
    section, _, field_name = name.rpartition(".")

    # It is what another tool calls one of our keys.
    for alias in (name, field_name):
        for key in KEYS.values():
            if alias in key.declared.known_as:
                return key.name

    # It is in the wrong section. A key for other work is no match, as `show.limit` is none for `corpus.limit`.
    namesakes = [key for key in KEYS.values() if _last_part(key.name) == field_name]
    if len(namesakes) == 1 and _is_for_same_work(namesakes[0], section, command):
        return namesakes[0].name

    # It has a slip of a letter or two, in the section, the field or both.
    candidates = namesakes if len(namesakes) > 1 else KEYS.values()
    near_section = _closest(section, [_section_of(key.name) for key in candidates], cutoff=0.8)
    if near_section is None:
        return None
    by_field_name = {_last_part(known): known for known in KEYS if _section_of(known) == near_section}
    near_field_name = _closest(field_name, by_field_name, cutoff=0.82)
    return by_field_name[near_field_name] if near_field_name else None


def _is_for_same_work(key: Key, typed_section: str, command: str | None) -> bool:
    """Whether the key is read by the command at hand, and by one of the commands that the typed section is for."""
    if command is not None and command not in key.commands:
        return False
    # If there is no such section, it says nothing about the work that is meant, and every command counts.
    section = getattr(Config(), typed_section, None)
    section_commands = command_names(getattr(section, "READ_BY", COMMANDS))
    return any(name in key.commands for name in section_commands)


def _closest(word: str, candidates: Iterable[str], cutoff: float) -> str | None:
    matches = difflib.get_close_matches(word, list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _section_of(name: str) -> str:
    return name.rpartition(".")[0]


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
