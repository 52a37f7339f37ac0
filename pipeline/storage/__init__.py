"""Files on a disk or in a bucket, written whole and checked when they are read."""
