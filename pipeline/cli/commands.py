"""The commands, and the text of `--help`."""

import json
import re
import textwrap
from dataclasses import dataclass
from itertools import groupby

from pipeline.config import CONF_DIR, Config, flatten


@dataclass(frozen=True)
class Command:
    """`keys` has the keys that it reads, a section as `NAME.`, and `writes` the key of the folder that it replaces."""

    summary: str
    keys: str
    example: str
    writes: str = ""

    def reads(self, key: str) -> bool:
        """A key after a minus sign is an exception to its section."""
        words = ["format", *self.keys.split()]
        return f"-{key}" not in words and any(f"{key}.".startswith(word.rstrip(".") + ".") for word in words)


# A wheel carries the reference page beside conf/, inside the package.
REFERENCE = CONF_DIR.parent / "docs/configuration.md"
_TOKENIZER = "tokenizer. validate. train.vocab_size encode. -encode.engine output.dtype corpus.pair_field"
_TOKENIZER += " chat. corpus.messages_field corpus.completion_field corpus.chosen_field corpus.rejected_field"
_JOB = "executor. task. workers"
_TOKENIZE = f"tokenizer. train. validate. corpus. encode. chat. output. gates. purge.keep_copies {_JOB}"
_SELECT = f"output.dir snapshot select. mix. corpus.blocklist {_JOB}"
_RUN = "tokenizer.path=openai-community/gpt2 corpus.path=data/ output.dir=out"
COMMANDS = {
    "run": Command(
        "Validate, tokenize and show statistics (the default). Run it again to resume or refresh",
        _TOKENIZE,
        _RUN,
        writes="output.dir",
    ),
    "validate": Command(
        "Check the tokenizer. Needs no corpus; writes nothing", _TOKENIZER, "tokenizer.path=my-tokenizer/"
    ),
    "train": Command(
        "Learn the vocabulary of a config that has none, into output.dir/tokenizer",
        f"{_TOKENIZER} train. corpus. -corpus.max_bad_fraction -corpus.max_removed_fraction "
        "-corpus.restore_purged output.dir output.rebuild",
        "tokenizer=byte-bpe train.vocab_size=16000 corpus.path=data/ output.dir=out",
        writes="output.dir",
    ),
    "tokenize": Command(
        "Validate, write the missing parts and publish a snapshot", _TOKENIZE, _RUN, writes="output.dir"
    ),
    "stats": Command(
        "Print the summary and write report.html, from output.dir alone", "output.dir snapshot", "output.dir=out"
    ),
    "plan": Command(
        "Say what a run would add, redo, reuse and drop. Writes nothing",
        "tokenizer. train. validate. corpus. encode. chat. output. -output.part_mb",
        _RUN,
    ),
    "verify": Command(
        "Check an output, a pack or an export for damage, and for purged documents",
        f"output.dir snapshot pack.dir export.dir select.dir mix.sources {_JOB} -executor.wait",
        "output.dir=out",
    ),
    "gc": Command(
        "Delete what no kept snapshot needs", "output.dir gc. purge.dry_run", "output.dir=out gc.keep=1 gc.dry_run=true"
    ),
    "pin": Command("Keep a snapshot from gc", "output.dir snapshot", "output.dir=out snapshot=3"),
    "unpin": Command("Let gc have it again", "output.dir snapshot", "output.dir=out snapshot=3"),
    "compare": Command(
        "Set outputs side by side, in all or by group", "compare. output.dir", "out-gpt2 out-qwen compare.by=folder"
    ),
    "show": Command(
        "Print documents or a packed row, token by token",
        "output.dir snapshot show. pack.dir executor. -executor.wait workers",
        "output.dir=out 'show.text=some words' show.limit=3",
    ),
    "purge": Command(
        "Run with a blocklist, then delete all in the output that holds a listed document",
        f"{_TOKENIZE.replace('task.', '')} -executor.wait purge. gc.dry_run pack.dir export.dir select.dir",
        f"{_RUN} corpus.blocklist=takedowns.txt purge.dry_run=true",
        writes="output.dir",
    ),
    "select": Command(
        "Say what pack and export would take of each source, and list what they would leave out",
        f"{_SELECT} pack.length pack.strategy pack.too_long",
        "output.dir=out select.dedup=near select.benchmarks=evals/ select.dir=selection",
        writes="select.dir",
    ),
    "pack": Command(
        "Make fixed-length training sequences",
        f"{_SELECT} -select.dir pack. gc.keep",
        "output.dir=out pack.dir=packed pack.length=2048 select.validation_fraction=0.01",
        writes="pack.dir",
    ),
    "export": Command(
        "Write the files of Megatron, nanotron, OLMo-core or llm.c",
        f"{_SELECT} -select.dir export.",
        "output.dir=out export.dir=megatron",
        writes="export.dir",
    ),
}

_HELP = """\
tokenmill: turn a text corpus into exact training tokens.

Usage: tokenmill [COMMAND] key=value ...

Commands:
{commands}

Common keys:
  tokenizer.path=PATH         A folder, a JSON file or a Hub id
  tokenizer=NAME              Or a preset, trained on the corpus (default: whitespace-32k):
                              {presets}
  corpus.path=PATH            A file, folder, glob or URL, or [a,list]
  corpus=sample               Or real text that needs no download
  corpus.text_field=text      The field with the text; dotted if nested
  output.dir=DIR              A new folder, an earlier output, or an s3:// URL
  corpus.messages_field=NAME  The field with a conversation, for chat data
  encode.eos_token=TOKEN      The token that ends each document (default: the tokenizer's)
  workers=N                   Default: the CPUs that this process may use
  executor=slurm              Or executor=ray: do the work on a cluster
  format=json                 Print the result as one JSON value

Examples:
  tokenmill run corpus=sample output.dir=out
  tokenmill run tokenizer.path=openai-community/gpt2 corpus.path=data/ output.dir=out workers=2
  tokenmill validate tokenizer.path=my-tokenizer/
  tokenmill show output.dir=out show.limit=1
  tokenmill pack output.dir=out pack.dir=packed pack.length=2048 select.dedup=near
  tokenmill --multirun tokenizer=chat-roles,byte-bpe corpus=sample 'output.dir=sweep/${{tokenizer.preset}}'

`--cfg job` prints every key with its value. `--config-dir`, `--config-name` and `--multirun` are
Hydra's; see `--hydra-help`. `tokenmill COMMAND --help` explains the keys of one command.
"""


def _meanings() -> dict[str, str]:
    """Each key's cell in the reference page, without the markup."""
    meanings: dict[str, str] = {}
    for keys, meaning in re.findall(r"^\| (`.*?) \|.*?\| (.*) \|$", REFERENCE.read_text("utf-8"), re.MULTILINE):
        plain = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", meaning).replace("`", "")
        meanings |= dict.fromkeys(re.findall(r"`([\w.]+)`", keys), plain)
    return meanings


def command_help(name: str) -> str:
    command = COMMANDS[name]
    meanings = _meanings()
    defaults = {key: value for key, value in flatten(Config()).items() if command.reads(key)}
    lines = [f"tokenmill {name}: {command.summary}.", "", "Example:", f"  tokenmill {name} {command.example}", ""]
    lines.append("Its keys, with their defaults:")
    keys = sorted(defaults, key=lambda key: not key.startswith(f"{name}."))  # its own section first
    for meaning, own in groupby(keys, meanings.__getitem__):
        lines += [f"  {key}={json.dumps(defaults[key])}".replace('"', "") for key in own]
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join([*lines, ""])


def help_text() -> str:
    return _HELP.format(
        commands="\n".join(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()),
        presets=", ".join(sorted(path.stem for path in (CONF_DIR / "tokenizer").glob("*.yaml"))),
    )
