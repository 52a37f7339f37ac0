"""Learn a byte-level BPE with rustbpe, which is deterministic.

gigatoken's trainer slows down with the square of the number of tied pairs: it takes minutes for a
large vocabulary from a small corpus, where this takes seconds.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from pipeline.errors import TokenizerError
from pipeline.tokenizer.assemble import Layout, assemble, entries, select_merges
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import to_alphabet
from pipeline.tokenizer.template import steps

# How the ByteLevel pre-tokenizer splits text.
_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPARE_MERGES = 64  # an entry that spells an added token is left out


def check_trainable(skeleton: Spec) -> None:
    split = list(steps(skeleton.stored.get("pre_tokenizer")))
    gpt2 = [(s["type"], s.get("add_prefix_space", True), s.get("use_regex", True)) for s in split]
    obstacle = None
    if skeleton.stored and skeleton.model_type != "BPE":
        obstacle = f"a {skeleton.model_type} model"
    elif skeleton.model.get("continuing_subword_prefix") or skeleton.model.get("end_of_word_suffix"):
        obstacle = "a subword prefix or suffix"
    elif skeleton.step_types("normalizer"):
        obstacle = f"the normalizer {' + '.join(skeleton.step_types('normalizer'))}"
    elif gpt2 not in ([], [("ByteLevel", False, True)]):
        obstacle = f"the pre-tokenizer {' + '.join(skeleton.step_types('pre_tokenizer'))} as configured"
    if obstacle:
        raise TokenizerError(
            f"{skeleton.files.name(TOKENIZER)} asks for {obstacle}. Training supports only a BPE with no "
            "normalizer and the ByteLevel pre-tokenizer (use_regex on, add_prefix_space off).",
            "Change the file to that, or train elsewhere and set tokenizer.vocabulary=PATH.",
        )


def learn(skeleton: Spec, layout: Layout, size: int, sample: list[bytes]) -> Json:
    import rustbpe

    texts: Iterator[str] = (piece.decode() for piece in sample)
    if layout.added:
        # The encoder cuts added tokens out first, longest first. Entries that hold one are wasted.
        added = re.compile("|".join(map(re.escape, sorted(layout.added, key=len, reverse=True))))
        texts = (between for text in texts for between in added.split(text))
    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts, 256 + layout.merges_needed(size) + _SPARE_MERGES, pattern=_GPT2_SPLIT)
    learned = [to_alphabet(bytes(token)) for token, _ in trainer.get_mergeable_ranks()[256:]]
    reached = len(layout.added) + 256 + sum(token not in layout.added for token in learned)
    if reached >= size:
        merges = select_merges(layout, _merges_of(learned), size)
        if (reached := entries(layout, merges)) == size:
            return assemble(skeleton, layout, merges)
    top = max((token["id"] for token in layout.added.values()), default=0)
    smaller = f", or set train.vocab_size={reached} or less" if top < reached else ""
    raise TokenizerError(
        f"The corpus is too small for {size:,} entries: a sample of {sum(map(len, sample)):,} bytes "
        f"gives only {reached:,}.",
        "Use more text (train.sample_mb bounds the sample), give a ready tokenizer as tokenizer.path, "
        f"borrow with tokenizer.vocabulary=PATH{smaller}.",
    )


def _merges_of(entries_in_order: Iterable[str]) -> Iterator[tuple[str, str]]:
    """rustbpe gives only the entries. Each was merged from the two pieces that earlier merges leave of it."""
    ranks: dict[tuple[str, str], int] = {}
    for entry in entries_in_order:
        pieces = list(entry)
        while len(pieces) > 2:
            _, place = min((ranks[pair], place) for place, pair in enumerate(pairwise(pieces)) if pair in ranks)
            pieces[place : place + 2] = [pieces[place] + pieces[place + 1]]
        left, right = pieces
        ranks[left, right] = len(ranks)
        yield left, right
