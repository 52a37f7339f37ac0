"""The two ways of learning from a corpus: `Training` makes a new vocabulary, and `Extension` adds to a pretrained one.

Each says which settings decide its result, learns a tokenizer.json from a stream of texts, and turns a stored
tokenizer.json back into a spec. `vocabulary.py` draws the sample and stores the result, in the same way for both.
"""

import heapq
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import xxhash

from pipeline.config import Config
from pipeline.output.recipe import Setting, digest
from pipeline.progress import log
from pipeline.tokenizer.byte_alphabet import from_alphabet
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.spec import COMPONENTS, Spec
from pipeline.tokenizer.vocabulary.extending import learn_extension, with_extension
from pipeline.tokenizer.vocabulary.layout import assign_ids, with_vocabulary
from pipeline.tokenizer.vocabulary.splits import DEFAULT_SPLIT, PATTERNS, known_pattern, named_pre_tokenizer
from pipeline.tokenizer.vocabulary.training import DEFAULT_SIZE, learn_vocabulary

# The stored value of `train.split` for a skeleton that is trained with its own pre-tokenizer.
OWN_SPLIT = "the tokenizer's own"
# A *bare mark* is an entry that is one combining mark, such as a vowel sign, without its letter. Several among the
# first entries show that the corpus is rich in marks, and then we warn of a split that cuts words at them.
_ENTRIES_CHECKED_FOR_MARKS = 2000
_MIN_MARKS_TO_WARN = 3
# An extension is measured on this share of its sample, up to this size.
_HELD_OUT_SHARE = 0.03
_MAX_HELD_OUT_BYTES = 1_000_000
# Few words have more characters than this, so it is how far we look for the start of one.
_LONG_WORD = 20


class Learned(NamedTuple):
    tokenizer: Json
    held_out: list[str]  # texts of the sample that it was not learned from


class Method(Protocol):
    """A way of learning. It can be pickled, since `learn` runs in a process of its own."""

    default_sample_mb: float
    task: str  # what it learns, in words for the log, such as "32,000 entries"
    settings: dict[str, Setting]  # all that decides the result, apart from the sample

    def learn(self, texts: Iterable[str], text_bytes: int) -> Learned:
        """Learn from texts of about this size in all."""

    def spec_of(self, tokenizer: Json) -> Spec:
        """Return the user's tokenizer with a vocabulary that was learned, now or earlier."""

    def warn(self, learned: Spec) -> None:
        """Log what the user should know about a vocabulary that has just been learned."""


def choose_method(spec: Spec, config: Config) -> Method:
    return Extension(spec, config.train.extend) if config.train.extend else Training(spec, config)


class Training:
    """Learns a whole vocabulary for a skeleton, which is a tokenizer that has everything but a vocabulary."""

    # 100,000 entries need about this much for their rarest ones to be chosen by more than chance.
    default_sample_mb = 1000.0

    def __init__(self, skeleton: Spec, config: Config) -> None:
        self._skeleton = skeleton
        self._vocab_size = config.train.vocab_size
        self._asked_split = config.train.split
        self._layout = assign_ids(skeleton, self._vocab_size)
        self._size = self._layout.size or DEFAULT_SIZE

        # The user's own file decides. A preset is not theirs to edit, so there `train.split` does, if it is given.
        overrides_preset = self._asked_split and not config.tokenizer.path
        if skeleton.steps("pre_tokenizer") and not overrides_preset:
            self._split = OWN_SPLIT
            self._pre_tokenizer = skeleton.stored["pre_tokenizer"]
        else:
            self._split = self._asked_split or DEFAULT_SPLIT
            self._pre_tokenizer = named_pre_tokenizer(self._split)

        self.task = f"{self._size:,} entries (split: {self._split})"
        added_tokens = list(self._layout.added.values())
        components = [skeleton.stored.get(name) for name in COMPONENTS]
        self.settings: dict[str, Setting] = {
            "tokenizer config": digest([added_tokens, components]),
            "train.vocab_size": self._size,
            "train.split": self._split,
        }

    def learn(self, texts: Iterable[str], text_bytes: int) -> Learned:
        tokenizer = learn_vocabulary(self._skeleton, self._pre_tokenizer, self._layout, self._size, texts, text_bytes)
        return Learned(tokenizer, held_out=[])

    def spec_of(self, tokenizer: Json) -> Spec:
        return with_vocabulary(self._skeleton, tokenizer, self._vocab_size)

    def warn(self, learned: Spec) -> None:
        if self._asked_split and self._split == OWN_SPLIT:
            log.warning("train.split has no effect, since %s has a pre-tokenizer of its own", learned.files.origin)
        cuts_at_marks = known_pattern(self._pre_tokenizer) in (PATTERNS["gpt2"], PATTERNS["llama3"])
        if cuts_at_marks and _count_bare_marks(learned) >= _MIN_MARKS_TO_WARN:
            log.warning(
                "this split cuts words at vowel signs and other marks, and the corpus has many, as Hindi and Thai do. "
                "Such text would need far fewer tokens with train.split=o200k or train.split=qwen"
            )


def _count_bare_marks(spec: Spec) -> int:
    """Return how many of the entries that were learned first are a single combining mark."""
    first_merges = spec.merges.pairs()[:_ENTRIES_CHECKED_FOR_MARKS]
    texts = [from_alphabet("".join(merge)).decode(errors="replace") for merge in first_merges]
    return sum(len(text) == 1 and unicodedata.category(text).startswith("M") for text in texts)


class Extension:
    """Learns `count` further entries for a pretrained tokenizer."""

    # Less than for a whole vocabulary: there are fewer entries to learn, and each distinct word takes more memory.
    default_sample_mb = 100.0

    def __init__(self, pretrained: Spec, count: int) -> None:
        self._pretrained = pretrained
        self._count = count
        self.task = f"{count:,} more entries"
        self.settings: dict[str, Setting] = {"pretrained tokenizer": pretrained.digest, "train.extend": count}

    def learn(self, texts: Iterable[str], text_bytes: int) -> Learned:
        held_out = _HeldOut(min(_HELD_OUT_SHARE * text_bytes, _MAX_HELD_OUT_BYTES))
        tokenizer = learn_extension(self._pretrained, self._count, held_out.pass_on_others(texts))
        return Learned(tokenizer, list(held_out.copies))

    def spec_of(self, tokenizer: Json) -> Spec:
        return with_extension(self._pretrained, tokenizer)

    def warn(self, learned: Spec) -> None:
        """An extension has the tokenizer's own split, and so nothing to warn of."""


class _HeldOut:
    """Keeps up to `max_bytes` of a stream of texts back from learning, so that the result can be measured on them.

    It keeps the texts with the lowest hashes, which is a random choice from the entire stream. Copies of a text have
    one hash, and so are kept or passed on together. If one copy were learned from, the figure would be too good.
    """

    def __init__(self, max_bytes: float) -> None:
        self.copies: Counter[str] = Counter()  # the texts that are kept, and how often each has occurred
        self._free_bytes = max_bytes
        self._heap: list[tuple[int, str]] = []  # negated hashes, so that the highest is on top
        # The lowest hash that was given up. Nothing above it is kept, since a copy of it may have been passed on.
        self._hash_limit = 2**64

    def pass_on_others(self, texts: Iterable[str]) -> Iterator[str]:
        """Yield the texts to learn from. When they end, `copies` has the others."""
        for text in texts:
            utf8 = text.encode()
            hash = xxhash.xxh3_64_intdigest(utf8)
            if not text or hash >= self._hash_limit:
                yield text
                continue
            if text not in self.copies:
                heapq.heappush(self._heap, (-hash, text))
            self.copies[text] += 1
            self._free_bytes -= len(utf8)
            while self._free_bytes < 0 and len(self._heap) > 1:
                yield from self._give_up_highest()
        if self._free_bytes < 0:
            yield from self._keep_only_the_end()

    def _give_up_highest(self) -> list[str]:
        negated_hash, text = heapq.heappop(self._heap)
        self._hash_limit = -negated_hash
        count = self.copies.pop(text)
        self._free_bytes += count * len(text.encode())
        return [text] * count

    def _keep_only_the_end(self) -> list[str]:
        """Give up the start of the one text that is left, which is too long by itself, as in a small corpus."""
        text, count = self.copies.popitem()
        excess_share = -self._free_bytes / (count * len(text.encode()))
        cut = int(len(text) * excess_share)
        # Cut between words, if one starts nearby. A text of a word or two is not cut, and then nothing is kept.
        if (space := text.rfind(" ", max(0, cut - _LONG_WORD), cut + 1)) > 0:
            cut = space
        if cut < _LONG_WORD:
            return [text] * count
        self.copies[text[cut:]] = count
        return [text[:cut]] * count
