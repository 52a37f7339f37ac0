"""The keys that say where the corpus is, how its files are parsed, and which fields are tokenized."""

import codecs
import re
from dataclasses import dataclass
from typing import Any

from pipeline.config.commands import Group
from pipeline.config.key import FRACTION, Between, InRecipe, NoEffect, Section, key
from pipeline.config.sections.compare import WITHOUT_CANDIDATES
from pipeline.errors import ConfigError

BESIDE_MESSAGES_FIELD = NoEffect(
    lambda config: config.corpus.messages_field is not None,
    "beside corpus.messages_field, since the chat template lays out the rows",
)
WITHOUT_CONVERSATIONS = NoEffect(lambda config: not config.corpus.is_chat, "without conversations or preference pairs")


def _check_encoding(name: str, encoding: str) -> None:
    try:
        codecs.lookup(encoding)
        "".encode(encoding)  # The lookup also finds codecs that are not for text, such as base64.
    except LookupError:
        raise ConfigError(
            f"{name}={encoding} is not a known text encoding.",
            "Use a Python codec name, such as utf-8, utf-16 or latin-1.",
        ) from None


def _check_delimiter(name: str, delimiter: str) -> None:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ConfigError(f"{name}={delimiter!r} is not valid.", "Give one character; a tab is $'\\t' in bash.")


def _check_field_names(name: str, value: object) -> None:
    field_names = value if isinstance(value, list) else [value]
    if not field_names or not all(isinstance(field_name, str | int) for field_name in field_names):
        raise ConfigError(f"{name}={value} names no field.", "Give a name, or a list of names such as [text,content].")


@dataclass(kw_only=True)
class CorpusConfig(Section):
    """The text to tokenize. A *record* is one entry of an input file, such as a line of JSON or of a CSV table."""

    READ_BY = (Group.READS_CORPUS, "compare")
    NO_EFFECT = (WITHOUT_CANDIDATES,)

    # Which files are read.
    path: Any = key(
        None,
        "Where the corpus is: a file, a folder, a glob pattern or a URL, or a list of those. To try tokenmill without "
        "data, give `corpus=sample` instead, which reads Python's standard library.",
        manual="corpus.md#which-files-are-read",
        overview="corpus.path=PATH",
        one_or_many=True,
        known_as=["input", "data", "data_dir", "corpus.dir", "corpus.files"],
        alternative="output.dir",
    )
    dataset: str | None = key(None, "The name of a dataset on the Hugging Face Hub, to read in place of `corpus.path`.")
    config: str | None = key(None, "The configuration of `corpus.dataset` to read, such as `en`.")
    split: str | None = key(
        None,
        "The split to read, if the corpus is a dataset on the Hub or a `DatasetDict` that was saved to disk.",
        default_text="`train` on the Hub, and all splits on disk",
    )
    revision: str | None = key(None, "The branch, tag or commit of `corpus.dataset` to read.")
    include: list[str] = key(
        [],
        "Shell patterns, such as `*.jsonl`. If you give any, only the input files that match one of them are read.",
        alternative="mix.sources.NAME.include",
    )
    exclude: list[str] = key(
        [],
        "Shell patterns of files and folders to leave out.",
        alternative="mix.sources.NAME.include",
    )

    # How a file is parsed.
    format: str = key(
        "auto",
        "The format of the input files. With `auto`, each file's extension decides. To read all files in one format, "
        "give `jsonl`, `json`, `parquet`, `arrow`, `csv`, `tsv`, `wet` or `text`.",
        manual="corpus.md#formats",
        recipe=InRecipe.ALWAYS,
    )
    encoding: str = key(
        "utf-8",
        "The character encoding of the files, by its name in Python, such as `latin-1`.",
        check=_check_encoding,
        normalize=lambda encoding: codecs.lookup(encoding).name,
        formats=["jsonl", "json", "csv", "tsv", "text"],
        recipe=InRecipe.ALWAYS,
    )
    records_field: str | None = key(
        None,
        'If an input file is one JSON object, such as `{"data": [...]}`, this names the field that holds the list of '
        "records.",
        formats=["jsonl", "json"],
        recipe=InRecipe.UNLESS_DEFAULT,
    )

    # Which fields of a record are used.
    text_field: Any = key(
        "text",
        "The field of each record that holds the text. Use dots for a nested field, as in `turns.0.text`. If you "
        "give a list, such as `[text,content]`, the first of those fields that a record has is used.",
        overview="corpus.text_field=NAME",
        check=_check_field_names,
        one_or_many=True,
        recipe=InRecipe.BY_EFFECT,
        no_effect=[BESIDE_MESSAGES_FIELD],
        known_as=["text", "field", "text_key", "text_column"],
    )
    text_template: str | None = key(
        None,
        "A format string that joins several fields into the text, such as `'{title}\\n\\n{body}'`. It takes the place "
        "of `corpus.text_field`.",
        recipe=InRecipe.BY_EFFECT,
        no_effect=[BESIDE_MESSAGES_FIELD],
    )
    pair_field: str | None = key(
        None,
        "The field that holds a second text, for models that take a pair of texts. The tokenizer's post-processor "
        "joins the two.",
        read_by=[Group.LOADS_TOKENIZER, "compare"],
        recipe=InRecipe.BY_EFFECT,
    )
    messages_field: str | None = key(
        None,
        "For chat data, the field that holds a conversation as a list of messages. In a preference pair, this field "
        "holds the prompt.",
        manual="chat.md",
        overview="corpus.messages_field=NAME",
        read_by=[Group.LOADS_TOKENIZER, "compare"],
        recipe=InRecipe.BY_EFFECT,
    )
    completion_field: str | None = key(
        None,
        "For prompts with completions, the field that holds the answer to train on. The field in `corpus.text_field` "
        "is then the prompt.",
        manual="chat.md#the-shapes-of-records",
        read_by=[Group.LOADS_TOKENIZER, "compare"],
        recipe=InRecipe.BY_EFFECT,
    )
    chosen_field: str | None = key(
        None,
        "The field that holds the better answer of a preference pair.",
        manual="chat.md#preference-pairs",
        read_by=[Group.LOADS_TOKENIZER, "compare"],
        recipe=InRecipe.BY_EFFECT,
    )
    rejected_field: str | None = key(
        None,
        "The field that holds the worse answer of a preference pair.",
        read_by=[Group.LOADS_TOKENIZER, "compare"],
        recipe=InRecipe.BY_EFFECT,
    )
    tools_field: str = key(
        "tools",
        "The field that describes the tools which a conversation may call.",
        recipe=InRecipe.BY_EFFECT,
        no_effect=[WITHOUT_CONVERSATIONS],
    )
    id_field: str = key(
        "id",
        "The field that holds the record id. Its value goes into the output's `id` column, and a blocklist names "
        "records by it.",
        recipe=InRecipe.ALWAYS,
    )
    keep_fields: list[str] = key(
        [],
        "Further fields to copy into the output, as columns of strings. You can filter or group by them later.",
        recipe=InRecipe.ALWAYS,
    )

    # What is left out or replaced.
    blocklist: str | None = key(
        None,
        "A file that lists the record ids to leave out, one on each line. The output remembers them, so later runs "
        "leave them out even without the file.",
        manual="purge.md#the-blocklist",
        read_by=["rollback", Group.READS_CORPUS, Group.SELECTS, "compare"],
        if_repeated="Join the files.",
    )
    restore_purged: bool = key(
        False,
        "If true, blocked and purged documents come back, unless this run's `corpus.blocklist` lists their record "
        "ids. Without a blocklist, all of them come back.",
        manual="purge.md#the-ledger",
        read_by=[Group.READS_CORPUS],
    )
    drop_lines: str | None = key(
        None,
        "Give `menus` to take the menus and footers out of crawled pages before they are tokenized. This drops each "
        "line that does not end like a sentence, or has fewer than five words.",
        manual="corpus.md#dropping-menus",
        choices=["menus"],
        recipe=InRecipe.UNLESS_DEFAULT,
    )
    mask: list[str] = key(
        [],
        "The kinds of personal data to replace with harmless examples before the text is tokenized.",
        manual="corpus.md#masking-personal-data",
        choices=["email", "ip", "phone", "card"],
        recipe=InRecipe.BY_EFFECT,
    )
    mask_with: dict[str, str] = key(
        {},
        "Your own replacement text for one kind of personal data in `corpus.mask`, as in "
        "`corpus.mask_with.email=[EMAIL]`.",
        literal=True,
        recipe=InRecipe.BY_EFFECT,
    )

    # Tables and plain text.
    delimiter: str | None = key(
        None,
        "The one character that separates the cells of a table.",
        default_text="found from the header",
        check=_check_delimiter,
        formats=["csv", "tsv"],
        recipe=InRecipe.ALWAYS,
    )
    quoted: bool = key(
        True,
        'Whether the cells of a table may be enclosed in double quotes. Set it to false if `"` is ordinary text there.',
        formats=["csv", "tsv"],
        recipe=InRecipe.ALWAYS,
    )
    text_unit: str = key(
        "file",
        "Whether each whole `file` is one document, or each `line`.",
        choices=["file", "line"],
        formats=["text"],
        recipe=InRecipe.ALWAYS,
    )
    separator: str | None = key(
        None,
        "Splits a file into documents at each line that consists of exactly this text. Give an empty value to split "
        "at blank lines.",
        formats=["text"],
        recipe=InRecipe.ALWAYS,
    )
    newlines: str = key(
        "keep",
        "What happens to the line ends inside a text. `keep` leaves them as they are, and `lf` turns CRLF and CR into "
        "LF.",
        choices=["keep", "lf"],
        recipe=InRecipe.ALWAYS,
    )

    # Limits.
    max_bad_fraction: float = key(
        0.001,
        "The largest share of records that may be rejected, for example because they cannot be parsed. If more are "
        "rejected, the run fails and publishes nothing.",
        manual="corpus.md#bad-records-and-bad-files",
        limits=FRACTION,
        read_by=[Group.TOKENIZES, "plan"],
    )
    max_record_mb: float = key(
        64,
        "The size of the largest record that is read, in megabytes. A larger one is rejected.",
        limits=Between(0.0001, 1024),
        normalize=float,
        recipe=InRecipe.ALWAYS,
    )
    max_removed_fraction: float = key(
        0.5,
        "The largest share of the corpus that may have vanished or become empty since the last run. If more is gone, "
        "the run is refused, because the cause is often a wrong path or a missing mount.",
        limits=FRACTION,
        read_by=[Group.TOKENIZES, "plan"],
    )
    split_mb: float = key(
        24,
        "An input file of more than this many megabytes is divided among several workers. With 0, no file is divided.",
        manual="corpus.md#units-of-work",
        limits=Between(0, 10**9),
    )

    @property
    def max_record_bytes(self) -> int:
        return int(self.max_record_mb * 1e6)

    @property
    def is_remote(self) -> bool:
        """Whether the corpus or its blocklist is read over the network."""
        locations = [*self.paths(), self.blocklist or ""]
        return bool(self.dataset) or any("://" in location for location in locations)

    @property
    def is_chat(self) -> bool:
        """Whether the records are conversations or preference pairs, and not plain text."""
        return any(name is not None for name in (self.messages_field, self.completion_field, self.chosen_field))

    def paths(self) -> list[str]:
        """Return `path` as a list, whether one path was given, several, or none."""
        given = self.path if isinstance(self.path, list) else [self.path]
        return [str(path) for path in given if path not in (None, "")]

    def check(self) -> None:
        self._check_location()
        self._check_fields()
        if self.separator is not None:
            # A backslash with an n is what a user types who means a line end.
            has_line_end = re.search(r"\n|\\n", self.separator)
            if has_line_end or self.text_unit == "line":
                raise ConfigError(
                    "corpus.separator is the content of the one line that stands between two documents.",
                    "Give it with no line end, and without corpus.text_unit=line. Leave it empty for a blank line.",
                )
        for kind in sorted(self.mask_with):
            if kind not in self.mask:
                raise ConfigError(
                    f"corpus.mask_with.{kind} is for a kind that is not masked.", "Add it to corpus.mask."
                )

    def _check_location(self) -> None:
        if (self.config or self.revision) and not self.dataset:
            raise ConfigError(
                "corpus.config and corpus.revision need corpus.dataset, which is not set.", "Set it, or drop them."
            )
        if self.paths() and self.dataset:
            raise ConfigError("Both corpus.path and corpus.dataset are set.", "Give one of them.")

    def _check_fields(self) -> None:
        if self.text_template is not None and self.text_field != "text":
            raise ConfigError("Both corpus.text_field and corpus.text_template are set.", "Give one of them.")
        if (self.chosen_field is None) != (self.rejected_field is None):
            raise ConfigError("A preference pair needs corpus.chosen_field and corpus.rejected_field.", "Give both.")
        # Each of these keys gives the records another shape, so at most one may be set.
        shape_keys = ("pair_field", "messages_field", "completion_field", "chosen_field")
        given = [name for name in shape_keys if getattr(self, name)]
        is_pair_with_messages = given == ["messages_field", "chosen_field"]  # the messages are then the pair's prompt
        if len(given) > 1 and not is_pair_with_messages:
            raise ConfigError(f"Both corpus.{given[0]} and corpus.{given[1]} are set.", "Give one of them.")
        if given and self.drop_lines:
            raise ConfigError(
                f"corpus.drop_lines is for web pages, and would cut lines out of the records of corpus.{given[0]}.",
                "Give one of the two.",
            )
