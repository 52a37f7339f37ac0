"""The text of `tokenmill --help` and `tokenmill COMMAND --help`, made from the declarations in `pipeline.config`."""

import textwrap

from pipeline.config import COMMANDS, CONF_DIR, KEYS
from pipeline.config.catalog import Key
from pipeline.config.commands import DEFAULT_COMMAND
from pipeline.config.describe import default_as_typed, description

_WIDTH = 100
_OVERVIEW = """\
tokenmill turns a text corpus into exact training tokens.

`run` tokenizes the corpus into a folder, the output. Each run that changes the output publishes a
numbered version of it, a snapshot. `pack` and `export` turn an output into files for a trainer.

Usage: tokenmill [COMMAND] key=value ...

Commands (the default is `{default_command}`):
{commands}

Common keys:
{keys}

The presets for tokenizer=NAME are:
{presets}

Examples:
  tokenmill run corpus=sample output.dir=out
  tokenmill run tokenizer.path=openai-community/gpt2 corpus.path=data/ output.dir=out workers=2
  tokenmill validate tokenizer.path=my-tokenizer/
  tokenmill show output.dir=out show.limit=1
  tokenmill pack output.dir=out pack.dir=packed pack.length=2048 select.dedup=near
  tokenmill --multirun tokenizer=chat-roles,byte-bpe corpus=sample 'output.dir=sweep/${{tokenizer.preset}}'

More:
  tokenmill COMMAND --help              Explain all the keys of one command.
  --config-dir DIR --config-name NAME   Read keys from the file DIR/NAME.yaml.
  --cfg job                             Print every key with its value, and run nothing.
  --multirun                            Run once for each of a key's comma-separated values.
  --hydra-help                          List the other flags of Hydra, which reads the keys.
"""


def overview_help() -> str:
    """Return the text of `tokenmill --help`: every command, and the keys that most runs need."""
    commands = [_wrapped(f"  {name:<10}", command.summary) for name, command in COMMANDS.items()]
    common_keys = [key.declared for key in KEYS.values() if key.declared.overview]
    keys = [_wrapped(f"  {declared.overview:<28}", declared.meaning) for declared in common_keys]
    presets = sorted(path.stem for path in (CONF_DIR / "tokenizer").glob("*.yaml"))
    return _OVERVIEW.format(
        default_command=DEFAULT_COMMAND,
        commands="\n".join(commands),
        keys="\n".join(keys),
        presets=_wrapped("  ", ", ".join(presets)),
    )


def command_help(name: str) -> str:
    """Return the text of `tokenmill NAME --help`: an example, and each key that the command reads."""
    command = COMMANDS[name]
    lines = [_wrapped(f"tokenmill {name}: ", command.summary), ""]
    lines += ["Example:", f"  tokenmill {name} {command.example}", ""]
    lines.append("Its keys, with their defaults (null means that a key is not set):")

    keys = [key for key in KEYS.values() if name in key.commands]
    # The section that is named after the command comes first.
    keys.sort(key=lambda key: not key.name.startswith(f"{name}."))
    for key in keys:
        for shown in (key, *key.entry_keys()):
            lines += [f"  {_with_default(shown)}", _wrapped(" " * 6, description(shown))]
    return "\n".join([*lines, ""])


def _with_default(key: Key) -> str:
    if key.declared.default_text:
        return f"{key.name}  (default: {key.declared.default_text})"
    return f"{key.name}={default_as_typed(key)}"


def _wrapped(label: str, text: str) -> str:
    """Wrap a text into a column that starts after the label."""
    indent = " " * len(label)
    return textwrap.fill(text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False)
