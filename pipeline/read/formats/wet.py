"""Read Common Crawl's WET files, which hold the extracted text of web pages.

A WET file is a WARC file: a series of records, each with headers and a body. The first has the type `warcinfo`, and
describes the file. Each of the others has the type `conversion`, and becomes a document.

`warcio` does the parsing. It is lenient, and would read a damaged file as a shorter one, so each record is checked.
"""

from collections.abc import Iterator
from typing import IO, Any

from pipeline.read.fields import Fields
from pipeline.read.read_errors import UnreadableError
from pipeline.read.records import BadRecordError, Block, Record, in_blocks, text_record, too_large
from pipeline.read.shard import Shard
from pipeline.read.streams import BLOCK_BYTES

# The fields that a record has beside its text, and the WARC header that each comes from.
_HEADER_OF_FIELD = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


def read_wet(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    return in_blocks(_read_records(file, fields), fields)


def _read_records(file: IO[bytes], fields: Fields) -> Iterator[Record]:
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    records = WARCIterator(file, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            has_length = record.rec_headers.get_header("Content-Length", "").isdigit()
            # `err_count` rises when a record does not end where its header says. `warcio` only prints a warning.
            if not has_length or record.rec_type is None or records.err_count:
                raise EOFError(f"the header of record {number} is incomplete")
            if record.rec_type not in ("conversion", "warcinfo"):
                raise UnreadableError(
                    f"it holds {record.rec_type} records, and only the conversion records of a WET file are text"
                )
            # One byte more than the limit shows whether the record is too large.
            body = _read_body(record, number, fields.corpus.max_record_bytes + 1)
            if record.rec_type == "conversion":
                yield number, _record_value(record, body, fields)
    except ArchiveLoadFailed as error:
        raise EOFError(str(error)) from None
    if records.err_count:
        raise EOFError("its last record is longer than its header says")


def _read_body(record: Any, number: int, max_bytes: int) -> bytes:
    """Return the body's first `max_bytes`, and skip the rest. Raise `EOFError` if the file ends within it."""
    body: bytes = record.raw_stream.read(max_bytes)
    while record.raw_stream.read(BLOCK_BYTES):
        pass
    missing_bytes = record.raw_stream.limit  # `warcio` counts this down from the header's Content-Length.
    if missing_bytes or (record.length and not body):
        raise EOFError(f"it ends within record {number}")
    return body


def _record_value(record: Any, body: bytes, fields: Fields) -> dict[str, str] | BadRecordError:
    if len(body) > fields.corpus.max_record_bytes:
        return too_large(fields.corpus)
    text = text_record(body, fields)
    if isinstance(text, BadRecordError):
        return text
    metadata = {}
    for field, header in _HEADER_OF_FIELD.items():
        if value := record.rec_headers.get_header(header):
            metadata[field] = value
    return metadata | text
