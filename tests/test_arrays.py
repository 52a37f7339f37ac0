"""The hashes of rows, which define samples and splits and so must never change."""

import pyarrow as pa
import pytest
import xxhash

from pipeline.arrays import row_hashes


@pytest.mark.parametrize("kind", [pa.string(), pa.binary(), pa.large_binary()])
@pytest.mark.parametrize("texts", [[], [""], ["", "a", "", "two\nlines", "é\0", ""], ["long " * 1000, "", "short"]])
def test_the_hash_of_a_row_is_xxh3_of_its_bytes(kind, texts):
    rows = pa.array(["before", *texts, "after"]).cast(kind)[1:-1]
    assert row_hashes(rows, 7).tolist() == [xxhash.xxh3_64_intdigest(text.encode(), 7) for text in texts]
