"""Common Crawl's WET files: a document for each conversion record."""

from collections.abc import Iterator
from typing import IO

from pipeline.corpus.fields import Fields
from pipeline.corpus.records import Block, Record, in_blocks, text_record, too_large
from pipeline.corpus.shard import Shard
from pipeline.corpus.streams import UnreadableError

_HEADERS = {
    "id": "WARC-Record-ID",
    "url": "WARC-Target-URI",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}


def read_wet(file: IO[bytes], shard: Shard, fields: Fields) -> Iterator[Block]:
    return in_blocks(_records(file, fields), fields)


def _records(file: IO[bytes], fields: Fields) -> Iterator[Record]:
    from warcio.archiveiterator import WARCIterator
    from warcio.exceptions import ArchiveLoadFailed

    records = WARCIterator(file, no_record_parse=True)
    try:
        for number, record in enumerate(records, 1):
            if (
                not record.rec_headers.get_header("Content-Length", "").isdigit()
                or record.rec_type is None
                or records.err_count
            ):
                raise EOFError(f"record {number} does not start with its whole header")
            if record.rec_type not in ("conversion", "warcinfo"):
                raise UnreadableError(
                    f"it holds {record.rec_type} records, and only the conversion records of a WET file are text"
                )
            data = record.raw_stream.read(fields.corpus.max_record_bytes + 1)
            is_large = len(data) > fields.corpus.max_record_bytes
            while record.raw_stream.read(1 << 20):
                pass
            if record.raw_stream.limit or (not data and record.length):
                raise EOFError(f"it ends within record {number}")
            if record.rec_type == "conversion":
                metadata = {
                    name: value for name, key in _HEADERS.items() if (value := record.rec_headers.get_header(key))
                }
                text = too_large(fields.corpus) if is_large else text_record(data, fields)
                yield number, metadata | text if isinstance(text, dict) else text
    except ArchiveLoadFailed as error:
        raise EOFError(str(error)) from None
    if records.err_count:
        raise EOFError("its last record is longer than its header says")
