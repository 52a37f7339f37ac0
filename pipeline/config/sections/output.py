"""The keys of the output folder, and of the commands that delete from it."""

from dataclasses import dataclass

from pipeline.config.commands import Group
from pipeline.config.key import Between, InRecipe, NoEffect, Section, key

_DEFAULT_KEEP = 3
BESIDE_MIX_SOURCES = NoEffect(
    lambda config: config.mix.sources,
    "beside mix.sources, where each source has a dir and a snapshot",
    commands=[Group.SELECTS],
)


@dataclass(kw_only=True)
class OutputConfig(Section):
    """The *output* is the folder that holds every tokenized document once, with statistics and the tokenizer."""

    READ_BY = (Group.READS_CORPUS,)

    dir: str | None = key(
        None,
        "The output folder, on disk or as an `s3://` URL. A run writes only to a folder that is new, empty, or an "
        "output of an earlier run.",
        manual="output.md",
        overview="output.dir=FOLDER",
        read_by=[Group.READS_CORPUS, Group.READS_SNAPSHOT, "gc", "compare", "history"],
        no_effect=[BESIDE_MIX_SOURCES],
        known_as=["out", "output", "output_dir", "out_dir", "output.path", "output.folder"],
    )
    rebuild: bool = key(
        False,
        "Set this to true to change the tokenizer of an existing output, or a setting that decides its tokens. "
        "Everything is then tokenized again. Without it, a run with such a change is refused.",
        manual="output.md#the-recipe",
        changes_result=False,
    )
    dtype: str = key(
        "auto",
        "The integer type in which token ids are stored. `auto` takes `uint16` if the largest token id fits, and "
        "`uint32` if not.",
        choices=["auto", "uint16", "uint32"],
        read_by=[Group.LOADS_TOKENIZER],
        recipe=InRecipe.BY_EFFECT,
    )
    part_mb: float = key(
        256,
        "The output rows are stored in Arrow files called parts. A new part is begun when one passes this many "
        "megabytes.",
        limits=Between(0.0001),
        read_by=[Group.TOKENIZES],
    )


@dataclass(kw_only=True)
class GcConfig(Section):
    """Which old snapshots are deleted to free space."""

    READ_BY = ("gc",)

    keep: int | None = key(
        None,
        "How many of the latest snapshots `gc` keeps. Pinned snapshots are kept as well. If you give this key to "
        "`pack`, it deletes the pack's older snapshots in the same way. Without the key, `pack` deletes none.",
        default_text=str(_DEFAULT_KEEP),
        limits=Between(1),
        read_by=["gc", "pack"],
    )
    dry_run: bool = key(
        False,
        "If true, the command says what it would delete, and changes nothing. It is the same as `purge.dry_run`.",
        read_by=["gc", "purge"],
    )

    @property
    def snapshots_to_keep(self) -> int:
        return _DEFAULT_KEEP if self.keep is None else self.keep


@dataclass(kw_only=True)
class PurgeConfig(Section):
    """How the documents in `corpus.blocklist` are [removed for good](purge.md)."""

    READ_BY = ("purge",)

    dry_run: bool = key(
        False,
        "If true, the command says what it would delete, and changes nothing. It is the same as `gc.dry_run`.",
        read_by=["gc", "purge"],
    )
    drop_pinned: bool = key(
        False,
        "If true, pinned snapshots that hold a document of the blocklist are deleted too. Otherwise the purge stops "
        "before it changes anything.",
    )
    keep_copies: bool = key(
        False,
        "By default, every run drops the exact copies of a purged document, whatever their record ids are. If true, "
        "those copies stay. Give it to `purge` and to every later run.",
        manual="purge.md#the-ledger",
        read_by=[Group.READS_CORPUS, "rollback"],
    )
