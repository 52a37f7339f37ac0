"""Count what a run tokenizes, and turn the counts into statistics, findings and gates.

The corpus is tokenized in *units*: portions that one worker handles at a time. Each unit stores its counts in its
*receipt*, the small file that marks it as done. All counts are of a kind that adds up. So when a later run tokenizes
only a few new units, the statistics of the whole corpus are still exact, and no old tokens are read again.

    batch --count--> Tally --freeze--> Counts (in a receipt) --add up--> Tally --summarize--> Stats (stats.json)

1. `counter.py` counts each batch in the worker, into a `Tally` (`tally.py`), which is stored as `Counts` (`counts.py`).
2. `delivery.py` judges the files that are new or changed, by what `usual.py` and `damage.py` say of their *profiles*.
3. `summary.py` turns the sum of all units into `Stats` (`model.py`), and `attention.py` picks out what to act on.
4. `gates.py` may refuse to publish the result. Either way, `history.py` has the figures that are kept of the run.

Those steps call on one module for each topic: `special_tokens.py`, `whitespace.py`, `chat.py`, `groups.py`,
`spot_checks.py`, `sources.py`, `profiles.py`, `mojibake.py` and `outliers.py`. `examples.py` has the excerpts that
illustrate the figures, and `delivery_findings.py` the words for a delivery.

Read `counts.py` first, then `counter.py`.

Terms:

- A *source* is one file of the corpus, and a *record* is an entry in it. Each record ends as a *document*, as an empty
  text, or as a *reject*: one that could not be used, or whose id is on a blocklist.
- A *row* is a tokenized text. It is one document, except that a conversation may give several rows. In examples and
  in `tokenmill show`, though, the field `row` is a record's number in its file.
- A *snapshot* is one published state of the output. It has its own statistics.
- A *delivery* is the files that are new or changed since the previous snapshot. A file's *profile* is the counts by
  which it is judged, such as its documents with mojibake.
- *Framing* puts special tokens, such as BOS and EOS, around a text. Those count as *inserted*.
- A *literal* is a special token's string in a text. It stays text if `encode.special_tokens` is `text`, and becomes the
  token if that is `match`.
- *Markers* are special tokens that come in pairs, such as `<|user|>` and `<|/user|>`. That is narrower than in
  `pipeline/encode/chat/`, where a marker is any string by which a template structures its text.
- *Unk* is the token for text that the tokenizer cannot spell.
- A *kept field* is a field of the records that `corpus.keep_fields` copies into the output, such as the language.
- A *finding* is a warning in the report. A *gate* is a limit that keeps a snapshot from being published.
"""
