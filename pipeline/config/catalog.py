"""Look up keys by their dotted names.

The sections declare keys as fields of nested dataclasses. The command line, the manual and the recipe want them flat,
as in `pack.length`. This module walks `Config` once, and gives each field as a `Key` in `KEYS`.

Some keys are dicts whose entries the user names, as in `corpus.mask_with.email` or `mix.sources.web.dir`. Only the dict
itself is in `KEYS`, and `find_key` also resolves the names below it.
"""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any, NamedTuple, get_args, get_origin

from pipeline.config.checks import is_section, section_of_entries
from pipeline.config.commands import command_names
from pipeline.config.key import Declaration, InRecipe, declaration_of
from pipeline.config.root import Config


class Key(NamedTuple):
    """A key with its full name. In `declared`, what it inherits from its section is filled in."""

    name: str
    type: Any
    default: Any
    declared: Declaration

    @property
    def commands(self) -> list[str]:
        """The names of the commands that read the key."""
        return command_names(self.declared.read_by or ())

    def entry_keys(self, entry_name: str = "NAME") -> list["Key"]:
        """Return the keys of one entry, if this key is a dict of sections as `mix.sources` is."""
        section = section_of_entries(self.type)
        return _keys_of(section, f"{self.name}.{entry_name}.", parent=self.declared) if section else []


def _keys_of(section: Any, prefix: str = "", parent: Declaration | None = None) -> list[Key]:
    """List the keys of a section's class, and those of the sections inside it.

    For an entry of a dict, such as `mix.sources.web`, `parent` is the dict's declaration. The entry's keys are then
    read by the same commands as the dict.
    """
    inherited_readers = parent.read_by if parent else section.READ_BY
    keys = []
    for section_field in fields(section):
        name = prefix + section_field.name
        if is_section(section_field.type):
            keys += _keys_of(section_field.type, f"{name}.")
            continue
        declared = declaration_of(section_field)
        declared = declared._replace(
            read_by=declared.read_by or inherited_readers,
            no_effect=(*section.NO_EFFECT, *declared.no_effect),
        )
        factory = section_field.default_factory
        default = section_field.default if factory is MISSING else factory()
        keys.append(Key(name, section_field.type, default, declared))
    return keys


KEYS = {key.name: key for key in _keys_of(Config)}


def find_key(name: str) -> Key | None:
    """Return the key with this dotted name, which may lead into a dict. Return None if there is no such key."""
    return _find_among(list(KEYS.values()), name)


def _find_among(keys: list[Key], name: str) -> Key | None:
    for key in keys:
        if name == key.name:
            return key
        if get_origin(key.type) is dict and name.startswith(f"{key.name}."):
            entry_name, _, below_entry = name.removeprefix(f"{key.name}.").partition(".")
            if below_entry and section_of_entries(key.type):
                return _find_among(key.entry_keys(entry_name), name)
            # An entry has the dict's type of value, and shares the dict's declaration.
            _, entry_type = get_args(key.type)
            return Key(name, entry_type, None, key.declared)
    return None


def flatten(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return the values of a `Config`, or of one section, by their dotted names."""
    values: dict[str, Any] = {}
    for section_field in fields(section):
        name = prefix + section_field.name
        value = getattr(section, section_field.name)
        if is_dataclass(value):
            values |= flatten(value, f"{name}.")
        else:
            values[name] = value
    return values


def recipe_entries(config: Config) -> dict[str, Any]:
    """Return the values that the recipe records directly, by their keys. See `InRecipe`."""
    entries = {}
    for name, value in flatten(config).items():
        key = KEYS[name]
        if key.declared.recipe not in (InRecipe.ALWAYS, InRecipe.UNLESS_DEFAULT):
            continue
        if key.declared.normalize:
            value = key.declared.normalize(value)
        if key.declared.recipe is InRecipe.ALWAYS or value != key.default:
            entries[name] = value
    return entries
