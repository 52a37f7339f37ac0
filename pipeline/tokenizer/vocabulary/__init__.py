"""Give a tokenizer a vocabulary, or add to the one that it has.

    the user has      and sets                     which is done by
    a skeleton        tokenizer.vocabulary=train   `training.py`, with `splits.py` and `layout.py`
    a skeleton        tokenizer.vocabulary=PATH    `borrowing.py`
    any tokenizer     train.add_tokens             `appending.py`
    a pretrained BPE  train.extend                 `extending.py`, with `continued_bpe.py`

Both ways of learning cut text into words with `words.py`. They take a stream of texts, and know nothing of corpora.

One rule holds throughout: an id that a model may rely on does not move. For a skeleton those are the ids that it
declares, and for a pretrained tokenizer all of them.
"""
