"""An output folder: immutable parts with receipts, and snapshots that one atomic write publishes."""
