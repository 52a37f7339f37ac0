"""The filters, which leave a document out for what it is itself, and the registry of all reasons to leave one out.

A filter is one file with a subclass of `filter.Filter`, and one entry in `FILTERS`. Everything else follows from that
entry: its count in the results and in `removed.parquet`, its settings in a folder's fingerprint, and its rows in the
report and in the terminal. docs/architecture.md walks through an example.
"""

from pipeline.config import SelectConfig
from pipeline.selection.filters import benchmarks, domains, length, quality, where
from pipeline.selection.filters.filter import Filter, Reason
from pipeline.selection.sources import Sources

# The filters apply in this order, and a document counts for the first that leaves it out. So cheap ones come first.
FILTERS: list[type[Filter]] = [
    length.LengthFilter,
    where.WhereFilter,
    domains.DomainFilter,
    quality.QualityFilter,
    benchmarks.BenchmarkFilter,
]
# A source of a mix has keys of its own for these. The others judge a row once, however many sources have it.
FILTERS_OF_A_SOURCE = (where.WhereFilter, quality.QualityFilter)

# Deduplication is not a filter, since it judges a document by other documents. It runs after the filters.
EXACT_COPY = Reason("exact", "exact copies", examples=2)
NEAR_COPY = Reason("near", "near copies", examples=6, examples_note="What only one side has is marked.")
COPY_REASONS = [EXACT_COPY, NEAR_COPY]

# Every reason to leave a document out, in the order of the steps.
REASONS = [filter_class.reason for filter_class in FILTERS] + COPY_REASONS


def configure_filters(sources: Sources, options: SelectConfig) -> list[Filter]:
    """Return the filters that the keys switch on, in their order. This checks their keys, before any work is done."""
    configured = [filter_class.configure(sources, options) for filter_class in FILTERS]
    return [active for active in configured if active is not None]
