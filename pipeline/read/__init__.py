"""Find a corpus's files, divide them into units of work, and read them as batches of documents.

This package knows nothing about tokenizers or outputs. Start with `reader.py`, which ties the rest together.

Terms:

    shard     One input file. Its `source` is its path below the corpus's folder, and is its name in the output.
    unit      The work that one worker takes at a time: a group of small shards, one shard, or a piece of a large one.
    piece     One share of a large shard that can be read from the middle. Its `span` says which bytes it covers.
    segment   One share of a large compressed shard, which can only be read from its start.
    record    One entry of a shard, such as a line of JSON or a row of a table. Its `row` is its index in the shard,
              from 0. Its `line` is where an editor would show it, from 1.
    chunk     About 1 MiB of a shard's bytes, cut with no regard to records.
    block     Consecutive whole records of one shard, which have been found but not yet parsed.
    batch     About 2 MiB of parsed documents as Arrow columns, from one or more shards.
    document  A record that has text. An encoder (outside this package) turns documents into rows of tokens.
    reject    A record that cannot become a document. It is kept with its reason, and the run goes on.

Some files here also explain themselves by what later steps do. docs/terms.md has more on most of these words:

    output    The folder that a run writes. Its rows lie in files called *parts*, and each unit ends with a *receipt*.
    refresh   A run on an existing output. It makes only the units whose files or *recipe* (settings) have changed.
    takedown  A document that must stay out of an output. The output's *ledger* remembers them all.
    pack      A folder of training rows, made from one output or from a *mix* of several.

The way of the data:

1. `listing/` finds the shards. `shard.py` tells whether one has changed since then.
2. `units.py` divides the shards into units. `spans.py` and `segments.py` cut the large ones.
3. `streams.py` opens and decompresses a shard, and a reader in `formats/` finds its blocks.
4. A block parses into columns (`records.py`, `values.py`) of the fields that the settings name (`fields.py`).
5. `batch.py` joins parsed blocks into batches, and sets rejects and empty texts apart.
6. `blocklist.py` drops listed documents, and `menus.py` the lines that are not prose. `masking.py` replaces the
   personal data that `personal.py` finds, and `kept.py` says how that is done in a kept field.

Two other users read through the same code: `items.py` reads test sets, and `training_sample.py` samples text to train
a vocabulary on. `read_errors.py` and `field_advice.py` word what goes wrong. `identity.py` defines the names and
hashes by which later steps recognize a document.

One rule holds throughout: no text is lost in silence. A bad record costs only itself, and is listed as a reject. Damage
that hides how many records are lost, such as a truncated file or an unclosed quote, stops the run.
"""
