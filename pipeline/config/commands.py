"""The commands of tokenmill.

To add a command, write its function, which takes a `Config` and returns a result, and add an entry to `COMMANDS`. The
entry puts it on the command line, in `--help`, in the manual, and in the `pipeline` module.

An entry does not list keys. It names the groups that the command belongs to, and each key names the groups or single
commands that read it. So a new command that runs tasks gets `workers` and the `executor` keys by joining one group.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple


class Group(Enum):
    """A kind of work that several commands do, and for which they read the same keys."""

    LOADS_TOKENIZER = auto()
    READS_CORPUS = auto()
    TOKENIZES = auto()  # writes parts, and publishes a snapshot of an output
    READS_SNAPSHOT = auto()  # works on one published snapshot
    SELECTS = auto()  # filters, deduplicates, splits and mixes documents
    RUNS_TASKS = auto()  # hands work to worker processes or to a cluster
    CAN_DETACH = auto()  # may exit while its tasks are still at work elsewhere


# Commands as a key refers to them: each item is a group, or the name of one command.
Readers = Collection[Group | str]


class Command(NamedTuple):
    """One command, such as `pack`."""

    # What it does, in whole sentences.
    summary: str
    # The dotted path of the function that runs it. It is imported only when it is called.
    function: str
    # What follows the command's name in the example of `--help`.
    example: str
    groups: Collection[Group] = ()
    # The key of the folder whose result it replaces. Each job of a sweep needs another value for that key.
    writes: str | None = None

    @property
    def function_name(self) -> str:
        """The name of its function in the `pipeline` module."""
        return self.function.rpartition(".")[2]


_TOKENIZING = (Group.LOADS_TOKENIZER, Group.READS_CORPUS, Group.TOKENIZES, Group.RUNS_TASKS)
_SELECTING = (Group.READS_SNAPSHOT, Group.SELECTS, Group.RUNS_TASKS, Group.CAN_DETACH)
_RUN_EXAMPLE = "tokenizer.path=openai-community/gpt2 corpus.path=data/ output.dir=out"

DEFAULT_COMMAND = "run"
COMMANDS = {
    "run": Command(
        "Validate the tokenizer, tokenize the corpus and show statistics. Run it again to resume after an "
        "interruption, or to tokenize only the input files that have changed.",
        function="pipeline.commands.tokenize.run",
        example=_RUN_EXAMPLE,
        groups=[*_TOKENIZING, Group.CAN_DETACH],
        writes="output.dir",
    ),
    "validate": Command(
        "Check the tokenizer for defects. This needs no corpus, and writes nothing.",
        function="pipeline.commands.tokenize.validate",
        example="tokenizer.path=my-tokenizer/",
        groups=[Group.LOADS_TOKENIZER],
    ),
    "train": Command(
        "Learn a vocabulary from the corpus or add tokens to a pretrained one, and save the tokenizer in the output "
        "folder.",
        function="pipeline.commands.train.train",
        example="tokenizer=byte-bpe train.vocab_size=16000 corpus.path=data/ output.dir=out",
        groups=[Group.LOADS_TOKENIZER, Group.READS_CORPUS],
        writes="output.dir",
    ),
    "tokenize": Command(
        "Do what `run` does, without showing the statistics.",
        function="pipeline.commands.tokenize.tokenize",
        example=_RUN_EXAMPLE,
        groups=[*_TOKENIZING, Group.CAN_DETACH],
        writes="output.dir",
    ),
    "stats": Command(
        "Print an output's statistics, and write its report.html. This needs only the output.",
        function="pipeline.commands.inspect.statistics",  # not `stats`, because `pipeline.stats` is a package
        example="output.dir=out",
        groups=[Group.READS_SNAPSHOT],
    ),
    "plan": Command(
        "Say which input files a run would add, tokenize again, reuse and drop. This writes nothing.",
        function="pipeline.commands.tokenize.plan",
        example=_RUN_EXAMPLE,
        groups=[Group.LOADS_TOKENIZER, Group.READS_CORPUS],
    ),
    "history": Command(
        "List the runs that changed an output or were stopped by a gate, with their figures.",
        function="pipeline.commands.history.history",
        example="output.dir=out",
    ),
    "rollback": Command(
        "Undo a bad run by publishing an earlier snapshot again, under a new number. This tokenizes nothing.",
        function="pipeline.commands.history.rollback",
        example="output.dir=out snapshot=5",
        groups=[Group.READS_SNAPSHOT],
        writes="output.dir",
    ),
    "verify": Command(
        "Check an output, a pack or an export for damage, and for purged documents.",
        function="pipeline.commands.maintain.verify",
        example="output.dir=out",
        groups=[Group.READS_SNAPSHOT, Group.RUNS_TASKS],
    ),
    "gc": Command(
        "Delete old snapshots, and the files that only they need.",
        function="pipeline.commands.maintain.gc",
        example="output.dir=out gc.keep=1 gc.dry_run=true",
    ),
    "pin": Command(
        "Protect a snapshot from being deleted by `gc`.",
        function="pipeline.commands.maintain.pin",
        example="output.dir=out snapshot=3",
        groups=[Group.READS_SNAPSHOT],
    ),
    "unpin": Command(
        "Allow `gc` to delete a pinned snapshot again.",
        function="pipeline.commands.maintain.unpin",
        example="output.dir=out snapshot=3",
        groups=[Group.READS_SNAPSHOT],
    ),
    "compare": Command(
        "Compare tokenizers on a sample of a corpus, or show the statistics of several outputs side by side.",
        function="pipeline.commands.inspect.compare",
        example="'compare.tokenizers=[openai-community/gpt2,my-tokenizer]' corpus.path=data/ compare.report=r.html",
    ),
    "show": Command(
        "Print documents or a packed row, token by token.",
        function="pipeline.commands.inspect.show",
        example="output.dir=out 'show.text=some words' show.limit=3",
        groups=[Group.READS_SNAPSHOT, Group.RUNS_TASKS],
    ),
    "purge": Command(
        "Remove the documents on a blocklist from an output for good, and delete the snapshots that hold them.",
        function="pipeline.commands.purge.purge",
        example=f"{_RUN_EXAMPLE} corpus.blocklist=takedowns.txt purge.dry_run=true",
        groups=_TOKENIZING,
        writes="output.dir",
    ),
    "select": Command(
        "Say which documents `pack` and `export` would take, and list those that they would leave out.",
        function="pipeline.commands.derive.select",
        example="output.dir=out select.dedup=near select.benchmarks=evals/ select.dir=selection",
        groups=_SELECTING,
        writes="select.dir",
    ),
    "pack": Command(
        "Arrange the selected documents into packed rows, which are the sequences that a model is trained on.",
        function="pipeline.commands.derive.pack",
        example="output.dir=out pack.dir=packed pack.length=2048 select.validation_fraction=0.01",
        groups=_SELECTING,
        writes="pack.dir",
    ),
    "export": Command(
        "Write the selected documents as the files of Megatron, nanotron, OLMo-core or llm.c.",
        function="pipeline.commands.derive.export",
        example="output.dir=out export.dir=megatron",
        groups=_SELECTING,
        writes="export.dir",
    ),
}


def command_names(readers: Readers) -> list[str]:
    """Return the commands that `readers` names, directly or through a group, in the order of `COMMANDS`."""
    names = []
    for name, command in COMMANDS.items():
        if name in readers or any(group in readers for group in command.groups):
            names.append(name)
    return names
