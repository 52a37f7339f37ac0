"""Compare tokenizers on a sample of a corpus, without tokenizing the corpus. This is `compare.tokenizers`.

A *candidate* is one of those tokenizers, and a *group* is a set of documents with one label, such as a language.

1. `candidates.py` reads each candidate's files, so that a wrong name fails before the corpus is read.
2. `sample.py` draws one sample into memory, and labels each document with its group. By default the label is the
   document's script, which `scripts.py` finds.
3. `examples.py` picks a few lines, to show how each candidate cuts them.
4. `candidates.py` encodes and counts the sample with each candidate, in worker processes. It uses the encoder and the
   counters of a run, so the figures are those that a run would give for the same documents.

The result is a `Compared` for each candidate. `pipeline/report/comparison.py` shows those, as it does for outputs.
"""
