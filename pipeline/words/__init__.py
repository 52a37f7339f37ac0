"""Compare texts by their words, straight from their ids: hashes of runs of words, sketches of them, and tables."""
