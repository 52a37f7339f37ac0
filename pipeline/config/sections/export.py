"""The keys of the `export` command."""

from dataclasses import dataclass
from typing import Any

from pipeline.config.checks import check_token_count
from pipeline.config.key import Section, key


@dataclass(kw_only=True)
class ExportConfig(Section):
    """How the selected documents are written in [a trainer's own file format](training.md#exports)."""

    READ_BY = ("export",)

    dir: str | None = key(
        None,
        "The folder of the export, on disk or as an `s3://` URL.",
        read_by=["export", "verify", "purge", "gc", "pin", "unpin"],
        known_as=["export.path"],
        alternative="pack.dir",
    )
    format: str = key("megatron", "The trainer whose files are written: `megatron`, `nanotron`, `olmo` or `llmc`.")
    name: str = key("corpus", "The prefix of the exported files' names.")
    part_tokens: Any = key(
        None,
        "A large export is cut into several files. This is the number of tokens in each, such as `500M`.",
        default_text="depends on the format",
        check=check_token_count,
    )
    shuffle: bool | None = key(
        None,
        "Whether the documents are shuffled before they are written.",
        default_text="true for `nanotron`, `llmc` and any mix",
    )
    drop_masks: bool = key(
        False,
        "If true, conversations are exported without their loss masks, so the model is trained on the questions too. "
        "Otherwise conversations are refused, because no export format can hold a loss mask.",
    )
