"""Compare and measure texts by their words, for near deduplication, the search for benchmarks and quality rules.

All three start from the same text, which is decoded once. Read `of_rows.py` first.

    of_rows.py       gives the text and the words of a snapshot's rows
    texts.py         decodes token ids to characters

Near deduplication and the search for benchmarks compare words, and share those:

    fold.py          reduces text to lower-case words without accents or punctuation
    runs.py          hashes each word, and from those any run of consecutive words (an n-gram)
    sketches.py      keeps a sample of a document's runs (MinHash), by which near copies are found
    phrases.py       keeps all runs of a benchmark in a table, and looks documents up in it
    run_sets.py      makes that look-up fast
    questions.py     finds the questions that are too short to count without their answers

The quality rules need the letter case, the punctuation and the lines, so they have words of their own:

    quality.py       computes the measures of the Gopher and FineWeb rules, from the counts of the next three
    word_counts.py   splits a text into words as those rules see them, and counts them
    line_counts.py   counts lines and paragraphs
    repeats.py       finds the runs of words that a document repeats
    properties.py    says which characters are letters, spaces or the end of a sentence

Whatever looks at every character or word is a plain loop, which Numba compiles:

    compiled.py      has the decorators `@kernel` and `@helper`, and the cache of machine code
    hashing.py       has the hash functions and the hash table that the loops share

A kernel handles many documents at once, end to end in one array. An array named `offsets` says where each starts.

Outputs store sketches, measures and the matches of benchmarks. With any change here that changes those, raise the
`revision` of their `Signer` (see `selection/signatures.py`).
"""
