"""Turn any failure to read a shard into one error that names the file and a remedy.

A format's reader does not need to know which file it reads. It raises `UnreadableError` with a clause such as "it has
no end marker", or `EOFError` for a truncated file, or it lets a library's error pass. Its caller wraps the reading in
`explain_read_errors`, which builds the sentence for the user.

These errors stop a run. A single bad record does not: see `records.BadRecordError`.
"""

import lzma
import shlex
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from isal import isal_zlib

from pipeline.errors import CorpusError
from pipeline.read.shard import Shard
from pipeline.zstd import zstd

# What the decompressors and parsers raise for a damaged file.
_CORRUPTION_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    UnicodeError,
    lzma.LZMAError,
    zstd.ZstdError,
    isal_zlib.error,
    pa.ArrowException,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)
_MAX_REASON_CHARACTERS = 200


class UnreadableError(Exception):
    """A file cannot be read any further. The message completes the sentence "Cannot read FILE: ..."."""


class NotTextError(UnreadableError):
    """A file is not text in the expected encoding.

    Where each file is one document, the message is stored as the reason of a reject.
    """


@contextmanager
def explain_read_errors(shard: Shard) -> Iterator[None]:
    """Raise a `CorpusError` about this shard in place of any error that reading it causes."""
    try:
        yield
    except UnreadableError as error:
        raise CorpusError(f"Cannot read {shard.source}: {error}.", _remedy(shard)) from None
    except _CORRUPTION_ERRORS as error:
        expected = f"{shard.compression} {shard.format}" if shard.compression else shard.format
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARACTERS]
        raise CorpusError(f"{shard.source} is truncated, corrupt or not {expected}: {reason}", _remedy(shard)) from None


def _remedy(shard: Shard) -> str:
    # The whole path is suggested, since a bare name would also exclude its namesakes in other folders. A URL on the Hub
    # is the exception: it holds a commit, so it would stop matching.
    path = shard.source if shard.location.startswith("hf://") else shard.location
    return f"Repair or replace it, or go on without it: corpus.exclude={shlex.quote(path)}"
