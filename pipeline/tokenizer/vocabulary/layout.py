"""Lay out a byte-level BPE vocabulary around the tokens that a skeleton declares.

A skeleton is a spec with added tokens and no vocabulary. The ids that it declares must hold, since a model's code may
rely on them. `training.py` supplies a list of merges, and takes these steps:

1. `assign_ids` gives every added token an id, and settles the size of the vocabulary.
2. `select_merges` takes as many merges as there is room for.
3. `assemble` gives the ids that are still free to the 256 bytes, and then to the results of the merges.
4. `with_vocabulary` puts that tokenizer.json into the skeleton.

For example, a skeleton declares <s> as 0 and <pad> as 299, and names </s> without an id. Its 300 entries are:

    0     1      2 to 257    258 to 298    299
    <s>   </s>   the bytes   41 merges     <pad>
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from pipeline.errors import TokenizerError, some
from pipeline.tokenizer.byte_alphabet import BYTE_ALPHABET, to_alphabet
from pipeline.tokenizer.files import CONFIG, MODEL, TOKENIZER, File, Json
from pipeline.tokenizer.spec import Spec, in_order_of_id
from pipeline.tokenizer.vocabulary.splits import GPT2_STEP

# The two entries that a merge joins.
Merge = tuple[str, str]
# Every byte-level vocabulary has an entry for each byte.
BYTE_COUNT = len(BYTE_ALPHABET)


@dataclass(frozen=True)
class Layout:
    """What is fixed about a vocabulary before it has any merges."""

    added: dict[str, Json]  # the added tokens with their final ids, by their string and in order of id
    size: int | None  # the number of entries that is asked for, if any

    def merged_entries_needed(self, size: int) -> int:
        """Return how many entries the merges must make, for the vocabulary to have this size."""
        return size - len(self.added) - BYTE_COUNT

    def size_with(self, merges: list[Merge]) -> int:
        """Return the size of the vocabulary with these merges. Two merges can make the same entry."""
        merged_entries = {left + right for left, right in merges}
        return len(self.added) + BYTE_COUNT + len(merged_entries)


def assign_ids(skeleton: Spec, vocab_size: int | None) -> Layout:
    """Return the layout for a skeleton, or raise TokenizerError if its tokens do not fit.

    Declared ids stay, and the other added tokens take the lowest free ids in the order in which they are listed. The
    size is `vocab_size` if that is given, or else the one that the skeleton declares or implies.
    """
    declared_ids = {token["id"] for token in skeleton.declared.values()}
    free_ids = (id for id in count() if id not in declared_ids)
    added = {}
    for content, token in skeleton.declared.items():
        id = next(free_ids) if token["id"] is None else token["id"]
        added[content] = token | {"id": id}

    highest_id = max((token["id"] for token in added.values()), default=-1)
    size_without_merges = len(added) + BYTE_COUNT
    if vocab_size:
        size = vocab_size
    elif declared_size := skeleton.declared_size():
        size = declared_size.size
    elif highest_id >= size_without_merges:
        size = highest_id + 1  # a token with so high an id is taken to be the last entry
    else:
        size = None

    smallest_size = max(size_without_merges, highest_id + 1)
    if size is not None and size < smallest_size:
        raise TokenizerError(
            f"A vocabulary of {size:,} entries cannot hold what {skeleton.files.origin} declares: "
            f"{len(added)} added tokens with ids up to {highest_id}, and 256 bytes.",
            f"Set train.vocab_size to at least {smallest_size}.",
        )
    if clashes := [repr(token) for token in added if token in BYTE_ALPHABET.values()]:
        raise TokenizerError(
            f"{skeleton.files.origin} declares {some(clashes)}, which a byte-level vocabulary uses for a byte.",
            "Rename these tokens in the config.",
        )
    return Layout(in_order_of_id(added), size)


def select_merges(layout: Layout, merges: Iterable[Sequence[str]], size: int) -> list[Merge]:
    """Return the first merges that fit into a vocabulary of this size, without those that would waste an entry.

    An entry is wasted if it contains an added token that always matches. With an added token of four spaces, for
    example, the model never sees four spaces in a row.
    """
    always_matched = [to_alphabet(content.encode()) for content, token in layout.added.items() if not token["special"]]
    entries = set(BYTE_ALPHABET.values())
    selected = []
    for left, right in merges:
        if left not in entries or right not in entries:  # it builds on a merge that was left out
            continue
        merged = left + right
        if merged in layout.added or any(token in merged for token in always_matched):
            continue
        is_full = len(entries) + len(layout.added) == size
        if is_full and merged not in entries:  # a second merge for the same entry takes no room
            break
        entries.add(merged)
        selected.append((left, right))
    return selected


def assemble(skeleton: Spec, layout: Layout, merges: list[Merge], pre_tokenizer: Json) -> Json:
    """Return the tokenizer.json, in format 1.0, that has this layout, these merges and this pre-tokenizer."""
    added_ids = {token["id"] for token in layout.added.values()}
    free_ids = (id for id in count() if id not in added_ids)
    byte_entries = [BYTE_ALPHABET[byte] for byte in range(BYTE_COUNT)]
    merged_entries = [left + right for left, right in merges]
    vocab = dict(zip(dict.fromkeys(byte_entries + merged_entries), free_ids, strict=False))

    # `tokenizers` keeps an added token's id only if the model has it as an entry, or if it follows the last entry.
    last_model_id = max(vocab.values())
    for content, token in layout.added.items():
        if token["id"] < last_model_id:
            vocab[content] = token["id"]

    return {
        "version": "1.0",
        "added_tokens": list(layout.added.values()),
        "normalizer": skeleton.stored.get("normalizer"),
        "pre_tokenizer": pre_tokenizer,
        "post_processor": skeleton.stored.get("post_processor"),
        "decoder": GPT2_STEP,
        "model": {
            "type": "BPE",
            "vocab": {token: vocab[token] for token in sorted(vocab, key=vocab.__getitem__)},
            "merges": [list(merge) for merge in merges],
        },
    }


def with_vocabulary(skeleton: Spec, tokenizer: Json, vocab_size: int | None) -> Spec:
    """Return the spec of the skeleton's files with this tokenizer.json. A `vocab_size` replaces that of its configs."""
    by_kind = dict(skeleton.files.by_kind)
    by_kind[TOKENIZER] = replace(by_kind.get(TOKENIZER, File(TOKENIZER, {})), data=tokenizer)
    for kind in (CONFIG, MODEL):
        if vocab_size and "vocab_size" in skeleton.files.data(kind):
            by_kind[kind] = replace(by_kind[kind], data=by_kind[kind].data | {"vocab_size": vocab_size})
    spec = Spec.merge(replace(skeleton.files, by_kind=by_kind, unconverted_vocabularies={}))
    # The skeleton's mistyped fields are gone from its files, but validation must still report them.
    return replace(spec, mistyped=skeleton.mistyped + spec.mistyped)
