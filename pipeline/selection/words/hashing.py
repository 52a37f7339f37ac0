"""The hash functions and the hash table that the kernels share. Arithmetic on hashes wraps around modulo 2^64."""

import numpy as np

from pipeline.selection.words.compiled import Hashes, Int64s, Uint32s, helper

# An odd number whose bits look random: 2^64 divided by the golden ratio.
BASE = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = -1
# A hash table has at least this many slots for each key. With most of them empty, a key seldom finds its own taken.
_SLOTS_PER_KEY = 4


@helper
def signed(value: np.uint64) -> int:
    """Return a part of a hash as an ordinary integer. In a kernel, `int` would leave it unsigned."""
    return np.int64(value)  # type: ignore[return-value]


@helper
def scramble(value: np.uint64) -> np.uint64:
    """Mix the bits of a number, as `arrays.scramble` does."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@helper
def extend(hash: np.uint64, item: np.uint64 | np.uint32) -> np.uint64:
    """Return the hash of a sequence after one more item. The hash of the empty sequence is BASE."""
    return (hash ^ np.uint64(item)) * BASE


@helper
def hash_characters(characters: Uint32s) -> np.uint64:
    hash = BASE
    for character in characters:
        hash = extend(hash, character)
    return scramble(hash)


@helper
def first_occurrences(keys: Hashes) -> Int64s:
    """Return, for each key, the index at which it first occurs. For the keys a b a a, that is [0, 1, 0, 0].

    This is a hash table with linear probing, in which each slot holds an index into `keys`.
    """
    bits = 1
    while 1 << bits < _SLOTS_PER_KEY * len(keys):
        bits += 1
    slots = np.empty(1 << bits, np.int32)
    for slot in range(len(slots)):
        slots[slot] = _EMPTY

    firsts = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        slot = signed(key >> np.uint64(64 - bits))
        while slots[slot] != _EMPTY and keys[slots[slot]] != key:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] == _EMPTY:
            slots[slot] = index
        firsts[index] = slots[slot]
    return firsts
