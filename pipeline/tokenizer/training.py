"""Learn a byte-level BPE vocabulary for a skeleton, from a sample of the corpus.

1. Cut the added tokens out of the sample, as the encoder will.
2. Have the rustbpe library learn the entries.
3. Work out the merges from those entries, since rustbpe does not return them.
4. Lay the result out around the skeleton's tokens, with `layout.py`.

`tokenizers` 1.0 has no trainer. gigatoken's slows down with the square of the number of tied pairs, and so takes
minutes for a large vocabulary from a small corpus. rustbpe takes seconds, and gives the same result every time.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from pipeline.errors import TokenizerError
from pipeline.tokenizer.byte_alphabet import to_alphabet
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.layout import BYTE_COUNT, Layout, Merge, assemble, select_merges
from pipeline.tokenizer.spec import Spec

# The size of a trained vocabulary, if neither the user nor the skeleton gives one.
DEFAULT_SIZE = 32_000
# The pattern by which the ByteLevel pre-tokenizer splits text into words. Training must split in the same way.
_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# We learn this many more entries than are needed, because `select_merges` may leave some out.
_SPARE_MERGES = 64


def learn(skeleton: Spec, layout: Layout, size: int, sample: list[bytes]) -> Json:
    """Return a tokenizer.json with exactly `size` entries, or raise TokenizerError if the sample is too small."""
    texts = _text_between_added_tokens(sample, layout)
    learned = _learn_entries(texts, layout.merges_needed(size) + _SPARE_MERGES)

    # Working out the merges takes a while, so first see whether there can be enough of them.
    reached = len(layout.added) + BYTE_COUNT + sum(entry not in layout.added for entry in learned)
    if reached < size:
        raise _too_small_error(layout, size, reached, sample)

    merges = select_merges(layout, _recover_merges(learned), size)
    reached = layout.size_with(merges)
    if reached != size:
        raise _too_small_error(layout, size, reached, sample)
    return assemble(skeleton, layout, merges)


def check_trainable(skeleton: Spec) -> None:
    """Raise TokenizerError if the skeleton asks for a kind of tokenizer that `learn` cannot make."""
    if feature := _unsupported_feature(skeleton):
        raise TokenizerError(
            f"{skeleton.files.name(TOKENIZER)} asks for {feature}. Training supports only a BPE with no "
            "normalizer and the ByteLevel pre-tokenizer (use_regex on, add_prefix_space off).",
            "Change the file to that, or train elsewhere and set tokenizer.vocabulary=PATH.",
        )


def _unsupported_feature(skeleton: Spec) -> str | None:
    if skeleton.stored and skeleton.model_type != "BPE":
        return f"a {skeleton.model_type} model"
    if skeleton.has_subword_affixes:
        return "a subword prefix or suffix"
    if normalizers := skeleton.step_types("normalizer"):
        return f"the normalizer {' + '.join(normalizers)}"
    pre_tokenizers = skeleton.steps("pre_tokenizer")
    if pre_tokenizers and not _is_gpt2_split(pre_tokenizers):
        return f"the pre-tokenizer {' + '.join(skeleton.step_types('pre_tokenizer'))} as configured"
    return None


def _is_gpt2_split(pre_tokenizers: list[Json]) -> bool:
    if len(pre_tokenizers) != 1:
        return False
    (step,) = pre_tokenizers
    options = (step.get("add_prefix_space", True), step.get("use_regex", True))
    return step["type"] == "ByteLevel" and options == (False, True)


def _text_between_added_tokens(sample: list[bytes], layout: Layout) -> Iterator[str]:
    """Yield the text that the model will see. The encoder takes added tokens out first, the longest first."""
    if not layout.added:
        yield from (text.decode() for text in sample)
        return
    longest_first = sorted(layout.added, key=len, reverse=True)
    added_token = re.compile("|".join(map(re.escape, longest_first)))
    for text in sample:
        yield from added_token.split(text.decode())


def _learn_entries(texts: Iterator[str], count: int) -> list[str]:
    """Return up to `count` entries besides the bytes, in the byte alphabet and in the order that they were learned."""
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts, BYTE_COUNT + count, pattern=_GPT2_SPLIT)
    return [to_alphabet(bytes(entry)) for entry, _rank in trainer.get_mergeable_ranks()[BYTE_COUNT:]]


def _recover_merges(entries: Iterable[str]) -> Iterator[Merge]:
    """Yield the merge that made each entry, given the entries in the order that they were learned.

    Encoding an entry with the merges before it leaves two parts, and those are its merge. For example, after the
    merge ("h", "e"), the entry "the" is encoded as "t" and "he".
    """
    ranks: dict[Merge, int] = {}
    for entry in entries:
        parts = list(entry)
        while len(parts) > 2:
            # Apply the merge of the lowest rank, at its first occurrence.
            _rank, index = min((ranks[pair], index) for index, pair in enumerate(pairwise(parts)) if pair in ranks)
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
        left, right = parts
        ranks[left, right] = len(ranks)
        yield left, right


def _too_small_error(layout: Layout, size: int, reached: int, sample: list[bytes]) -> TokenizerError:
    remedy = (
        "Use more text (train.sample_mb bounds the sample), give a ready tokenizer as tokenizer.path, "
        "borrow with tokenizer.vocabulary=PATH"
    )
    # A smaller vocabulary is a way out only if the declared ids fit into it.
    highest_id = max((token["id"] for token in layout.added.values()), default=0)
    if highest_id < reached:
        remedy += f", or set train.vocab_size={reached} or less"
    sample_bytes = sum(map(len, sample))
    return TokenizerError(
        f"The corpus is too small for {size:,} entries: a sample of {sample_bytes:,} bytes gives only {reached:,}.",
        f"{remedy}.",
    )
