"""Learn a byte-level BPE with gigatoken's trainer, which is deterministic and splits as GPT-2 does."""

import os
import re

from pipeline.errors import TokenizerError
from pipeline.tokenizer.assemble import Layout, assemble, entries, select_merges
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import to_alphabet
from pipeline.tokenizer.template import steps

_SEPARATOR = b"\xff"  # never part of UTF-8 text
_SPARE_MERGES = 64  # two merges can give the same token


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
    """Train on the sample. Run this in a process of its own: it silences stdout for good."""
    import gigatoken

    text = _SEPARATOR.join(sample)
    if layout.added:
        # The encoder cuts added tokens out first, longest first. Entries that hold one are wasted.
        longest_first = sorted((token.encode() for token in layout.added), key=len, reverse=True)
        text = re.sub(b"|".join(map(re.escape, longest_first)), _SEPARATOR, text)
    with open(os.devnull, "wb") as sink:  # the trainer prints its timings
        os.dup2(sink.fileno(), 1)
        os.dup2(sink.fileno(), 2)
    wanted = 256 + layout.merges_needed(size) + _SPARE_MERGES
    _, learned = gigatoken.train_bpe(text, wanted, [], separator=_SEPARATOR)
    merges = select_merges(layout, ((to_alphabet(a), to_alphabet(b)) for a, b in learned), size)
    reached = entries(layout, merges)
    if reached < size:
        top = max((token["id"] for token in layout.added.values()), default=0)
        smaller = f", or set train.vocab_size={reached} or less" if top < reached else ""
        raise TokenizerError(
            f"The corpus is too small for {size:,} entries: a sample of {sum(map(len, sample)):,} bytes "
            f"gives only {reached:,}.",
            f"Use more text, raise train.sample_mb, borrow with tokenizer.vocabulary=PATH{smaller}.",
        )
    return assemble(skeleton, layout, merges)
