"""The keys of the `compare` command."""

from dataclasses import dataclass

from pipeline.config.key import SEED, Between, NoEffect, Section, key
from pipeline.errors import ConfigError

# Outputs are compared by their stored statistics, so the keys for reading and encoding a corpus do not apply to them.
WITHOUT_CANDIDATES = NoEffect(
    lambda config: not config.compare.tokenizers, "without compare.tokenizers", commands=["compare"]
)


@dataclass(kw_only=True)
class CompareConfig(Section):
    """Which tokenizers or outputs are set [side by side](comparing.md), and how."""

    READ_BY = ("compare",)

    tokenizers: list[str] = key(
        [],
        "The tokenizers to compare on a sample of the corpus. Each is a folder, a JSON file, or the name of a model "
        "on the Hugging Face Hub.",
    )
    sample_mb: float = key(
        16,
        "The largest size of the sample on which the tokenizers are compared, in megabytes. The sample is held in "
        "memory.",
        limits=Between(0.001),
        no_effect=[WITHOUT_CANDIDATES],
    )
    seed: int = key(0, "The random seed that chooses the sample.", limits=SEED, no_effect=[WITHOUT_CANDIDATES])
    dirs: list[str] = key(
        [],
        "The output folders whose statistics are compared. Give either this or `compare.tokenizers`. You can also "
        "name the folders without the key, as in `tokenmill compare out-a out-b`.",
    )
    snapshots: list[int] = key(
        [],
        "The numbers of the snapshots to compare, as in `tokenmill compare out 'compare.snapshots=[4,5]'`. You can "
        "also give a snapshot's folder in place of an output.",
        default_text="the current one",
        no_effect=[NoEffect(lambda config: config.compare.tokenizers, "beside compare.tokenizers")],
    )
    by: str | None = key(
        None,
        "Breaks the comparison down by groups of documents. Give `folder` to group by the corpus's folders, or "
        "`source` to group by input file. When you compare tokenizers, you can also give `script` (the writing "
        "system) or any field of the records. When you compare outputs, you can also give one of "
        "`corpus.keep_fields`.",
        default_text="`script` when you compare tokenizers",
    )
    report: str | None = key(None, "An `.html` file to write the comparison to.")

    def check(self) -> None:
        if self.tokenizers and self.dirs:
            raise ConfigError(
                f"Both compare.tokenizers and outputs to compare ({self.dirs[0]}) are given.",
                "Give one of them. Write the candidates without spaces, as in 'compare.tokenizers=[a,b]'.",
            )
        if "" in self.tokenizers:
            raise ConfigError("compare.tokenizers has an empty name.", "Give a folder, a file or a Hub id for each.")
