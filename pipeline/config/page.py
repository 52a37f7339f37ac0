"""Generate `docs/configuration.md` from the declarations of the commands and keys.

`make docs` runs `python -m pipeline.config.page > docs/configuration.md`, and a test checks that the page is current.
"""

import inspect
from dataclasses import fields
from typing import Any

from pipeline.config.catalog import KEYS, Key
from pipeline.config.checks import is_section
from pipeline.config.commands import COMMANDS, DEFAULT_COMMAND, command_names
from pipeline.config.describe import default_as_typed, description, enumerate_words
from pipeline.config.root import Config

_PAGE = """\
# Configuration

<!-- Generated from pipeline/config by `make docs`. Edit the declarations, not this page. -->

    tokenmill run tokenizer.path=openai-community/gpt2 corpus.path=data output.dir=out workers=4

A command line is a command, followed by *keys* with their values. `tokenmill COMMAND --help` explains the keys that a
command reads. A key that has no effect gets a warning and not an error, so that one set of keys can serve every
command. Results go to stdout, and progress and logs to stderr. [Terms](terms.md) explains the words used here.

## Commands

| Command | What it does |
| --- | --- |
{commands}

`make help` lists the make targets for them.

## Values, files and sweeps

A value needs only the shell's quoting. A list is written `key=[a,b]`, and `null` unsets a key.

tokenmill is a [Hydra](https://hydra.cc) application, and Hydra's inner quotes work for every key that takes text. One
pair of quotes around a value, or around an item of a list, is not part of the text:

| You type | The value is |
| --- | --- |
| `'corpus.mask_with.email=[EMAIL]'` | `[EMAIL]` |
| `"corpus.mask_with.email='[EMAIL]'"` | `[EMAIL]` |
| `"show.text='\\"quoted\\"'"` | `"quoted"`, with its quotes |
| `"show.text='null'"` | The word `null` |
| `"corpus.include=['a,b.txt',c.txt]"` | A list of two names |

Settings can also live in a file, as in [the nightly guide](guide-nightly.md):

    tokenmill run --config-dir configs --config-name nightly workers=8

The command line outranks the file. In a file, a preset is written `tokenizer: {{preset: byte-bpe}}`. A *sweep* runs one
job for each of several values, and each job needs a folder of its own:

    tokenmill --multirun tokenizer=whitespace-32k,byte-bpe corpus=sample 'output.dir=sweep/${{tokenizer.preset}}'

## Keys

Keys marked ● belong to the [recipe](output.md#the-recipe): changing one on an existing output needs
`output.rebuild=true`. A megabyte is 1,000,000 bytes.

{sections}
"""


def render() -> str:
    command_rows = []
    for name, command in COMMANDS.items():
        note = " (default)" if name == DEFAULT_COMMAND else ""
        command_rows.append(f"| `{name}`{note} | {command.summary} |")

    general_keys = [key for key in KEYS.values() if "." not in key.name]
    sections = [f"### General\n\n{_table(general_keys, section_commands=[])}"]
    for config_field in fields(Config):
        if is_section(config_field.type):
            sections.append(_section(config_field.name, config_field.type))
    return _PAGE.format(commands="\n".join(command_rows), sections="\n\n".join(sections))


def _section(name: str, section: Any) -> str:
    keys = []
    for key in KEYS.values():
        if key.name.startswith(f"{name}."):
            keys += [key, *key.entry_keys()]
    commands = command_names(section.READ_BY)
    readers = f"Unless a row says otherwise, these keys are read by {_listed(commands)}."
    return "\n\n".join([f"### {name}", f"{inspect.getdoc(section)}\n{readers}", _table(keys, commands)])


def _table(keys: list[Key], section_commands: list[str]) -> str:
    rows = ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    for key in keys:
        name = f"`{key.name}` ●" if key.declared.recipe else f"`{key.name}`"
        meaning = description(key)
        is_in_named_entry = key.name not in KEYS  # It is read by the same commands as the row above it.
        if key.commands != section_commands and not is_in_named_entry:
            meaning += f" It is read by {_listed(key.commands)}."
        if key.declared.manual:
            meaning += f" [More]({key.declared.manual})"
        cells = [cell.replace("|", "\\|") for cell in (name, _default(key), meaning)]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def _default(key: Key) -> str:
    if key.declared.default_text:
        return key.declared.default_text
    return "" if key.default in (None, [], {}) else f"`{default_as_typed(key)}`"


def _listed(commands: list[str]) -> str:
    """Name the commands or, if that is shorter, the few that are not among them."""
    others = [f"`{name}`" for name in COMMANDS if name not in commands]
    if not others:
        return "every command"
    if len(others) <= 3:
        return f"every command but {enumerate_words(others)}"
    return enumerate_words([f"`{name}`" for name in commands])


if __name__ == "__main__":
    print(render(), end="")
