"""Learn further entries for a pretrained BPE from new text, as `train.extend` asks.

1. Count the words of the text.
2. Encode each distinct word with the old model.
3. Have `continued_bpe.py` go on merging from there.
4. Append the new entries after the largest old id, and their merges after the old ones.

A SentencePiece BPE needs two things more. It has no split, since SentencePiece applies its rules only in training, so
we apply such rules too. And it spells an unknown character in byte tokens such as <0xE1>, which the decoder would not
recognize if they were merged. So such a character becomes an entry of its own first.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

import numpy as np

from pipeline.arrays import Ragged, in_groups, view
from pipeline.errors import TokenizerError
from pipeline.tokenizer.byte_alphabet import to_alphabet
from pipeline.tokenizer.files import Json, NewToken
from pipeline.tokenizer.library import compile_tokenizer
from pipeline.tokenizer.merges import Merges
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.vocabulary.appending import pin_added_tokens, with_new_tokens
from pipeline.tokenizer.vocabulary.continued_bpe import NewEntry, continue_training
from pipeline.tokenizer.vocabulary.splits import BYTES_STEP, split_step
from pipeline.tokenizer.vocabulary.words import between_tokens, split_into_words

# The letters of a word. Persian and the Indic scripts also write the two zero-width joiners inside words.
_LETTERS = "\\p{L}\\p{M}\u200c\u200d"
# The words of a SentencePiece BPE: letters or punctuation, after at most one `▁`. A digit or a space stands alone.
_SENTENCEPIECE_WORD = rf"▁?[{_LETTERS}]+|▁?[^▁\s\p{{N}}{_LETTERS}]+|[\s\S]"
# How many characters of distinct words the library encodes in one call.
_BATCH_CHARACTERS = 1 << 19


def check_extendable(spec: Spec) -> None:
    """Raise TokenizerError if this is not a kind of tokenizer whose training can be continued."""
    if spec.model_type != "BPE":
        kind = f"a {spec.model_type} tokenizer, which has no merges to continue"
    elif spec.has_subword_affixes:
        kind = "a BPE with a subword prefix or suffix"
    elif "ByteLevel" in spec.step_types("normalizer"):
        kind = "a BPE with a ByteLevel normalizer"
    else:
        return
    raise TokenizerError(
        f"{spec.files.origin} is {kind}. train.extend supports byte-level BPE and SentencePiece BPE.",
        "Leave out train.extend. train.add_tokens can add special tokens to any tokenizer.",
    )


def learn_extension(old: Spec, count: int, texts: Iterable[str]) -> Json:
    """Return the tokenizer.json with `count` more entries, or raise TokenizerError if the texts give too few."""
    entries = list(islice(_new_entries(old, _count_words(old, texts)), count))
    if len(entries) < count:
        remedy = "Use more text (train.sample_mb bounds the sample)"
        raise TokenizerError(
            f"The corpus is too small for {count:,} new tokens: it gives only {len(entries):,}.",
            f"{remedy}, or set train.extend={len(entries)} or less." if entries else f"{remedy}.",
        )
    vocab = old.model_vocab | {entry.token: id for id, entry in enumerate(entries, old.size)}
    merges = old.merges.pairs() + [entry.merge for entry in entries if entry.merge]
    added_tokens = [token | {"id": old.vocab[content]} for content, token in old.added.items()]
    model = old.effective["model"] | {"vocab": vocab, "merges": merges}
    return pin_added_tokens(old.effective | {"added_tokens": added_tokens, "model": model})


def with_extension(old: Spec, tokenizer: Json) -> Spec:
    """Return the spec of a result of `learn_extension`, with the old ids of each new entry worked out."""
    vocab = tokenizer["model"]["vocab"]
    new_entries = sorted((token for token in vocab if token not in old.vocab), key=vocab.__getitem__)
    # Only a character has no merge, and each other new entry has exactly one.
    merge_count = sum(len(token) > 1 for token in new_entries)
    halves = {"".join(merge): merge for merge in Merges(tokenizer["model"]["merges"]).last(merge_count)}

    # An entry's old ids are those of its halves, each of which is an old entry or an earlier new one. If "ab" and
    # then "abc" are new, "ab" gets the ids of "a" and "b", and "abc" gets those followed by the id of "c".
    pieces: dict[str, list[int]] = {}
    for token in new_entries:
        if token in halves:
            left, right = (pieces.get(half) or [old.vocab[half]] for half in halves[token])
            pieces[token] = left + right
        else:
            pieces[token] = _ids_of_unknown_character(old, token)
    return with_new_tokens(old, tokenizer, [NewToken(vocab[token], token, pieces[token]) for token in new_entries])


def _count_words(spec: Spec, texts: Iterable[str]) -> dict[str, int]:
    """Return how often each word occurs. The words are written as the model's entries are."""
    steps = spec.steps("pre_tokenizer")
    if not spec.byte_level:
        steps += [split_step(_SENTENCEPIECE_WORD), BYTES_STEP]
    pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}

    counts: Counter[bytes] = Counter()
    for words in split_into_words(between_tokens(texts, spec.added), spec.stored.get("normalizer"), pre_tokenizer):
        encoded = words.as_binary().dictionary_encode()
        batch_counts = np.bincount(view(encoded.indices)).tolist()
        counts.update(dict(zip(encoded.dictionary.to_pylist(), batch_counts, strict=True)))
    spell = to_alphabet if spec.byte_level else bytes.decode
    return {spell(word): count for word, count in counts.items()}


def _new_entries(old: Spec, word_counts: dict[str, int]) -> Iterable[NewEntry]:
    """Encode the words with the old model, and yield what continued training learns from them.

    A character without an entry is *unknown*. It is either *unusable*, or *learnable* as an entry of its own.
    """
    unknown = sorted(set("".join(word_counts)) - old.model_vocab.keys())
    old_lengths = {character: len(_ids_of_unknown_character(old, character)) for character in unknown}
    # The model drops some characters, and never sees one that is an added token. Nothing is learned from such a word.
    unusable = {character for character in unknown if not old_lengths[character] or character in old.vocab}
    words = [word for word in word_counts if unusable.isdisjoint(word)]
    if not words:
        return []

    # Until they are learned, these characters have provisional ids.
    learnable = [character for character in unknown if character not in unusable]
    character_ids = {character: id for id, character in enumerate(learnable, old.size)}
    tokens = [""] * old.size + learnable
    for token, id in old.model_vocab.items():
        tokens[id] = token
    return continue_training(
        _encode_words(old.effective["model"] | {"vocab": old.model_vocab | character_ids}, words),
        np.array([word_counts[word] for word in words], np.int64),
        tokens,
        new_characters={id: old_lengths[character] for character, id in character_ids.items()},
        # A merge that made an old entry would change what texts that entry stands in.
        is_allowed=lambda token: token not in old.vocab,
    )


def _encode_words(model: Json, words: list[str]) -> Ragged:
    compiled = compile_tokenizer({"version": "1.0", "added_tokens": [], "model": model})
    batches = in_groups(words, len, _BATCH_CHARACTERS)
    return Ragged.joined([compiled.encode_batch(batch, as_text=True) for batch in batches])


def _ids_of_unknown_character(spec: Spec, character: str) -> list[int]:
    """Return the ids that the model gives a character without an entry: its bytes, or unk, or none."""
    if spec.byte_level:  # the character is the letter of a missing byte
        return []
    byte_tokens = [f"<0x{byte:02X}>" for byte in character.encode()]
    if spec.model.get("byte_fallback") and all(token in spec.model_vocab for token in byte_tokens):
        return [spec.model_vocab[token] for token in byte_tokens]
    unk = model_unk(spec.stored)
    return [spec.model_vocab[unk]] if unk in spec.model_vocab else []
