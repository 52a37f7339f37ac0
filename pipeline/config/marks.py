"""The formats that a corpus key is for, until `tokenizing/changes.py` reads them from `KEYS`."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.config.catalog import KEYS


class ForFormats(NamedTuple):
    names: Sequence[str]


def marked(section: object, kind: type[ForFormats]) -> list[tuple[str, ForFormats]]:
    keys = [key for key in KEYS.values() if key.declared.formats]
    return [(key.name.removeprefix("corpus."), kind(key.declared.formats)) for key in keys]
