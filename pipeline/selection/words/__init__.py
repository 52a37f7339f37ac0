"""Compare and measure texts by their words, for near deduplication, the search for benchmarks and quality rules.

The first two work straight from token ids, without building a Python string for each document:

    of_rows.py    gives the words of a snapshot's rows, with the help of the next two
    fold.py       reduces text to lower-case words without accents or punctuation
    runs.py       hashes each word, and from those any run of consecutive words (an n-gram)
    sketches.py   keeps a sample of a document's runs (MinHash), by which near copies are found
    phrases.py    keeps all runs of a benchmark in a table, and looks documents up in it

The quality rules need the punctuation and the lines, so they work on decoded text:

    quality.py    computes the measures of the Gopher and FineWeb rules
    repeats.py    finds the lines, paragraphs and runs of words that a document repeats

All of it handles many documents at once, end to end in one NumPy array, since a Python loop over words would be far
too slow. An array named `offsets` says where each document starts. One named `owners` has, for each word or line, the
index of its document. Arithmetic on hashes wraps around modulo 2^64.

Outputs store sketches and measures. With any change here that changes them, raise their kind's revision in
`selection/signatures.py`.
"""
