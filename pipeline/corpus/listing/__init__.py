"""Which files a corpus has: in folders, in buckets, on the Hub and in archives."""
