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

This page lists every command and every setting of tokenmill. A setting is called a *key*. You give a command first, and
then any number of `key=value` pairs:

    tokenmill run tokenizer.path=openai-community/gpt2 corpus.path=data output.dir=out workers=4

To look up the keys of one command in the terminal, add `--help`:

    tokenmill gc --help

```text
tokenmill gc: Delete old snapshots, and the files that only they need.

Example:
  tokenmill gc output.dir=out gc.keep=1 gc.dry_run=true

Its keys, with their defaults (null means that a key is not set):
  gc.keep  (default: 3)
...
```

A command prints its result to stdout, and its progress and logs to stderr. If you give a key that has no effect on a
command, you get a warning and not an error, so you can use one set of keys for all commands. [Terms](terms.md) explains
words such as *output*, *snapshot* and *pack*.

## Commands

| Command | What it does |
| --- | --- |
{commands}

In a checkout of the repository, each command also has a make target. `make help` lists them.

## Write a value

Write a list as `key=[a,b]`, and unset a key with `key=null`. If a value has spaces, brackets or other characters that
your shell would interpret, put the whole pair in quotes, as in `'show.text=some words'`.

tokenmill reads its keys with [Hydra](https://hydra.cc), which allows a second pair of quotes inside the shell's. These
inner quotes are not part of the value. You need them only if the text would otherwise mean something else, as the word
`null` does, or a comma inside an item of a list:

| You type | The value is |
| --- | --- |
| `'corpus.mask_with.email=[EMAIL]'` | `[EMAIL]` |
| `"corpus.mask_with.email='[EMAIL]'"` | `[EMAIL]` |
| `"show.text='\\"quoted\\"'"` | `"quoted"`, with its quotes |
| `"show.text='null'"` | The word `null` |
| `"corpus.include=['a,b.txt',c.txt]"` | A list of two names |

## Keep keys in a file

Save the keys as YAML, for example in `configs/nightly.yaml`. A key that the file leaves out keeps its default.

```yaml
tokenizer:
  path: openai-community/gpt2
corpus:
  path: data
output:
  dir: out
```

Then name the file's folder, and its name without `.yaml`. A key on the command line overrides the same key in the file.

    tokenmill run --config-dir configs --config-name nightly workers=8

To choose a preset in a file, write `tokenizer: {{preset: byte-bpe}}`.

## Try several values

With `--multirun`, the command runs once for each of a key's comma-separated values. Hydra calls this a *sweep*. Each
run needs a folder of its own, so use the key's value in the folder's name:

    tokenmill --multirun tokenizer=whitespace-32k,byte-bpe corpus=sample 'output.dir=sweep/${{tokenizer.preset}}'

This writes the outputs `sweep/whitespace-32k` and `sweep/byte-bpe`.

## Keys

The keys marked ● decide what an output contains. Together they are its [recipe](output.md#the-recipe). If you change
one of them for an existing output, the run is refused until you add `output.rebuild=true`.

An empty default means that the key is not set. A megabyte is 1,000,000 bytes.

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
    readers = f"Unless the table says otherwise, these keys are read by {_listed(commands)}."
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
            meaning += f" [Read more]({key.declared.manual})."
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
