"""The keys of the `compare` command."""

from dataclasses import dataclass

from pipeline.config.key import Section, key


@dataclass(kw_only=True)
class CompareConfig(Section):
    """Which outputs are set [side by side](statistics.md#comparing-tokenizers), and how."""

    READ_BY = ("compare",)

    dirs: list[str] = key(
        [], "The outputs to compare. You can also give them as plain words, as in `tokenmill compare out-a out-b`."
    )
    by: str | None = key(
        None,
        "Compares groups of documents as well as the totals. Give `folder` or `source` to group by the corpus's "
        "folders or files, or name one of `corpus.keep_fields`.",
    )
    report: str | None = key(None, "An `.html` file to write the comparison to.")
