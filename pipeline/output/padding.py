"""Give a file of fixed name another size in every snapshot, so that tools that sync by size copy it.

By default, `aws s3 sync` skips a download if the local file has the same size. A split's `state.json` names its data
files by hashes of fixed length, so its size would never change, and a training node would stay on the old rows.

Such files are therefore padded until `size % 1024 == number % 1024`, where the number is the snapshot's. Two versions
then differ in size unless they are a multiple of 1,024 snapshots apart. That also holds for a node that has missed
some snapshots, and it needs no record of earlier sizes.
"""

import msgspec

from pipeline.output.state import INFO
from pipeline.storage.sealed import seal_json, to_json

_SIZE_CYCLE = 1024
# A Parquet file ends with its footer, the footer's length in four bytes, and `PAR1`.
_PARQUET_TRAILER_BYTES = 8


def padding_for(size: int, number: int) -> int:
    """Return how many bytes to add to a file of this size in snapshot `number`."""
    return (number - size) % _SIZE_CYCLE


def padded(name: str, content: bytes, number: int) -> bytes:
    """Pad a JSON or Parquet file in a way that its readers ignore. Other files are returned as they are.

    So are a tokenizer's files: people and programs compare those byte for byte with a model's. And so
    is dataset_info.json, whose content never changes.
    """
    count = padding_for(len(content), number)
    if name.startswith("tokenizer/") or name.endswith(INFO):
        return content
    if name.endswith(".json"):
        line_end = b"\n" if content.endswith(b"\n") else b""
        return content.removesuffix(line_end) + b" " * count + line_end
    if name.endswith(".parquet"):
        # The footer locates the data by offsets from the file's start, so no reader looks at a gap before it.
        footer_bytes = int.from_bytes(content[-_PARQUET_TRAILER_BYTES:][:4], "little")
        footer_start = len(content) - _PARQUET_TRAILER_BYTES - footer_bytes
        return content[:footer_start] + bytes(count) + content[footer_start:]
    return content


def seal_padded(value: msgspec.Struct, number: int) -> bytes:
    """Encode a struct as sealed JSON. The padding goes before the seal, which must end the file."""
    data = to_json(value)
    return seal_json(data, padding_for(len(seal_json(data)), number))
