"""Files on a disk or in an S3 bucket, written atomically and checked when they are read.

The rest of the package uses the `Storage` protocol, and does not know which kind of storage is behind it.

- `storage.py` defines that protocol, and `places.py` opens the right implementation for a path or URL.
- `disk.py` implements it for file systems, with the help of `disk_swap.py`, `disk_switch.py` and `disk_support.py`.
- `s3.py` implements it for buckets, with the help of `lease.py` and `ranges.py`.
- `parts.py` writes and reads large files with checksums, and `sealed.py` does the same for JSON.
"""
