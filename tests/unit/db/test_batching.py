"""Batching by count and size."""

from hypothesis import given
from hypothesis import strategies as st

from midaz_streaming.db.sql import batch_by_size


@given(st.lists(st.integers(0, 15)))
def test_batches_keep_order_and_are_as_large_as_limits_allow(sizes):
    batches = list(batch_by_size(sizes, int, max_count=4, max_bytes=10))
    assert [size for batch in batches for size in batch] == sizes
    for index, batch in enumerate(batches):
        assert 1 <= len(batch) <= 4
        assert sum(batch) <= 10 or len(batch) == 1
        if index + 1 < len(batches):
            assert len(batch) == 4 or sum(batch) + batches[index + 1][0] > 10
