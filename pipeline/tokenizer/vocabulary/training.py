"""Learn a byte-level BPE vocabulary for a skeleton, from a stream of texts.

1. Cut the added tokens out of the texts, as the encoder will.
2. Have the rustbpe library count the words and learn the entries. It keeps only the distinct words in memory.
3. Work out the merges from those entries, since rustbpe does not return them.
4. Lay the result out around the skeleton's tokens, with `layout.py`.

rustbpe splits text by one pattern, and has no normalizer. For any other tokenizer, `words.py` finds the words, and
rustbpe gets them with a separator between them. That way is slower, and much slower with `tokenizers` 0.23.

`tokenizers` 1.0 has no trainer. gigatoken's slows down with the square of the number of tied pairs, and so takes
minutes for a large vocabulary from a small corpus. rustbpe takes seconds, and gives the same result every time.
"""

import unicodedata
from collections.abc import Iterable, Iterator
from itertools import pairwise

from pipeline.errors import TokenizerError
from pipeline.tokenizer.byte_alphabet import to_alphabet
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.vocabulary.layout import BYTE_COUNT, Layout, Merge, assemble, select_merges
from pipeline.tokenizer.vocabulary.splits import known_pattern
from pipeline.tokenizer.vocabulary.words import between_tokens, split_into_words

# The size of a trained vocabulary, if neither the user nor the skeleton gives one.
DEFAULT_SIZE = 32_000
# We learn this many more entries than are needed, because `select_merges` may leave some out.
_SPARE_MERGES = 64
# Words that are split already are joined with the null character, and this pattern finds them again.
_SEPARATOR = b"\0"
_BETWEEN_SEPARATORS = r"[^\x00]+"
# How many strings rustbpe holds at a time, and shares among its threads: texts, or long runs of joined words.
_BUFFERED_TEXTS = 1024
_BUFFERED_RUNS = 16


def learn_vocabulary(
    skeleton: Spec, pre_tokenizer: Json, layout: Layout, size: int, texts: Iterable[str], text_bytes: int
) -> Json:
    """Return a tokenizer.json with exactly `size` entries, or raise TokenizerError if the texts give too few.

    `size` is that of the layout, or the default if the layout has none. `text_bytes` is the size of the texts.
    """
    wanted = layout.merged_entries_needed(size) + _SPARE_MERGES
    learned = _learn_entries(skeleton, pre_tokenizer, between_tokens(texts, layout.added), wanted)

    # Working out the merges takes a while, so first see whether there can be enough of them.
    size_at_best = len(layout.added) + BYTE_COUNT + sum(entry not in layout.added for entry in learned)
    if size_at_best < size:
        raise _too_small_error(layout, size, size_at_best, text_bytes)
    merges = select_merges(layout, _recover_merges(learned), size)
    if layout.size_with(merges) < size:
        raise _too_small_error(layout, size, layout.size_with(merges), text_bytes)
    return assemble(skeleton, layout, merges, pre_tokenizer)


def check_trainable(skeleton: Spec) -> None:
    """Raise TokenizerError if the skeleton asks for a kind of tokenizer that we cannot train."""
    if feature := _unsupported_feature(skeleton):
        raise TokenizerError(
            f"{skeleton.files.name(TOKENIZER)} asks for {feature}. Training supports only a byte-level BPE, whose "
            "pre-tokenizer splits text into words and has a ByteLevel step.",
            "Change the file to that, or train elsewhere and set tokenizer.vocabulary=PATH.",
        )


def _unsupported_feature(skeleton: Spec) -> str | None:
    if skeleton.stored and skeleton.model_type != "BPE":
        return f"a {skeleton.model_type} model"
    if skeleton.has_subword_affixes:
        return "a subword prefix or suffix"
    if "ByteLevel" in skeleton.step_types("normalizer"):
        return "the normalizer ByteLevel"
    # The result has the ByteLevel decoder, which would leave the mark in the text.
    if any("▁" in (step.get("content"), step.get("prepend")) for step in skeleton.steps("normalizer")):
        return "SentencePiece's mark for a space"
    steps = skeleton.steps("pre_tokenizer")
    types = skeleton.step_types("pre_tokenizer")
    if steps and ("ByteLevel" not in types or "Metaspace" in types):
        return f"the pre-tokenizer {' + '.join(types)}"
    if types == ["ByteLevel"] and not steps[0].get("use_regex", True):
        return "a pre-tokenizer that does not split"
    return None


def _learn_entries(skeleton: Spec, pre_tokenizer: Json, texts: Iterator[str], count: int) -> list[str]:
    """Return up to `count` entries besides the bytes, in the byte alphabet and in the order that they were learned."""
    import rustbpe

    normalizers = skeleton.step_types("normalizer")
    pattern = known_pattern(pre_tokenizer)
    buffer_size = _BUFFERED_TEXTS
    if pattern is None or normalizers not in ([], ["NFC"]):
        batches = split_into_words(texts, skeleton.stored.get("normalizer"), pre_tokenizer)
        # rustbpe takes only valid UTF-8, and a step after ByteLevel can end a word inside a character.
        texts = (words.terminated(_SEPARATOR).decode(errors="ignore") for words in batches)
        pattern = _BETWEEN_SEPARATORS
        buffer_size = _BUFFERED_RUNS
    elif normalizers:
        texts = (unicodedata.normalize("NFC", text) for text in texts)

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(texts, BYTE_COUNT + count, buffer_size=buffer_size, pattern=pattern)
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


def _too_small_error(layout: Layout, size: int, reached: int, sample_bytes: int) -> TokenizerError:
    remedy = (
        "Use more text (train.sample_mb bounds the sample), give a ready tokenizer as tokenizer.path, "
        "borrow with tokenizer.vocabulary=PATH"
    )
    # A smaller vocabulary is a way out only if the declared ids fit into it.
    highest_id = max((token["id"] for token in layout.added.values()), default=0)
    if highest_id < reached:
        remedy += f", or set train.vocab_size={reached} or less"
    return TokenizerError(
        f"The corpus is too small for {size:,} entries: a sample of {sample_bytes:,} bytes gives only {reached:,}.",
        f"{remedy}.",
    )
