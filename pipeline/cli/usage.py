"""The commands, and the text of `--help`."""

from pipeline.config import CONF_DIR

COMMANDS = {
    "run": "Validate, tokenize and show statistics (the default). Run it again to resume or refresh",
    "validate": "Check the tokenizer. Needs no corpus; writes nothing",
    "train": "Learn the vocabulary of a config that has none, into output.dir/tokenizer",
    "tokenize": "Validate, write the missing parts and publish a snapshot",
    "stats": "Print the summary and write report.html, from output.dir alone",
    "plan": "Say what a run would add, redo, reuse and drop. Writes nothing",
    "verify": "Check an output against its manifest",
    "gc": "Delete what no kept snapshot needs",
    "pin": "Keep a snapshot from gc",
    "unpin": "Let gc have it again",
    "compare": "Set outputs side by side: tokenmill compare OUT1 OUT2",
    "pack": "Make fixed-length training sequences",
    "export": "Write Megatron .bin and .idx files",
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
  encode.special_tokens=text  `match` turns special tokens' strings into the tokens, for chat data
  workers=N                   Default: the CPUs that this process may use
  executor=slurm              Make the parts in a Slurm job array
  format=json                 Print the result as one JSON value

Examples:
  tokenmill run corpus=sample output.dir=out
  tokenmill run tokenizer.path=openai-community/gpt2 corpus.path=data/ output.dir=out workers=2
  tokenmill validate tokenizer.path=my-tokenizer/
  tokenmill pack output.dir=out pack.dir=packed pack.length=2048
  tokenmill --multirun tokenizer=chat-roles,byte-bpe corpus=sample 'output.dir=sweep/${{tokenizer.preset}}'

`--cfg job` prints every key with its value. `--config-dir`, `--config-name` and `--multirun` are
Hydra's; see `--hydra-help`. docs/configuration.md explains each key.
"""


def help_text() -> str:
    return _HELP.format(
        commands="\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        presets=", ".join(sorted(path.stem for path in (CONF_DIR / "tokenizer").glob("*.yaml"))),
    )
