"""Give a config that has no vocabulary a byte-level BPE, around the tokens that it declares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from pipeline.errors import TokenizerError, some
from pipeline.tokenizer.files import CONFIG, MODEL, TOKENIZER, File, Json
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import BYTE_ALPHABET, to_alphabet

DEFAULT_SIZE = 32_000
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


@dataclass(frozen=True)
class Layout:
    """The added tokens with their final ids, and the size that the config asks for, if any."""

    added: dict[str, Json]
    size: int | None

    def merges_needed(self, size: int) -> int:
        return size - len(self.added) - len(BYTE_ALPHABET)


def lay_out(skeleton: Spec, vocab_size: int | None) -> Layout:
    """Declared ids stay. The other tokens take the lowest free ids, in the order listed."""
    fixed = {token["id"] for token in skeleton.declared.values()} - {None}
    free = (id for id in count() if id not in fixed)
    added = {
        content: token | {"id": next(free) if token["id"] is None else token["id"]}
        for content, token in skeleton.declared.items()
    }
    top = max((token["id"] for token in added.values()), default=-1)
    least = len(added) + len(BYTE_ALPHABET)
    declared = skeleton.declared_size()
    size = vocab_size or (declared[0] if declared else None) or (top + 1 if top >= least else None)
    if size is not None and size < max(least, top + 1):
        raise TokenizerError(
            f"A vocabulary of {size:,} entries cannot hold what {skeleton.files.origin} declares: "
            f"{len(added)} added tokens with ids up to {top}, and 256 bytes.",
            f"Set train.vocab_size to at least {max(least, top + 1)}.",
        )
    if clashes := [repr(token) for token in added if token in BYTE_ALPHABET.values()]:
        raise TokenizerError(
            f"{skeleton.files.origin} declares {some(clashes)}, which a byte-level vocabulary uses for a byte.",
            "Rename these tokens in the config.",
        )
    return Layout(dict(sorted(added.items(), key=lambda item: item[1]["id"])), size)


def select_merges(layout: Layout, merges: Iterable[Sequence[str]], size: int | None) -> list[tuple[str, str]]:
    """The first merges that fit, without those whose result an added token would always pre-empt."""
    shadows = [to_alphabet(text.encode()) for text, token in layout.added.items() if not token["special"]]
    known, kept = set(BYTE_ALPHABET.values()), []
    for left, right in merges:
        token = left + right
        if left not in known or right not in known or token in layout.added:
            continue
        if any(shadow in token for shadow in shadows):
            continue
        if token not in known and size is not None and len(known) + len(layout.added) == size:
            break
        known.add(token)
        kept.append((left, right))
    return kept


def entries(layout: Layout, merges: list[tuple[str, str]]) -> int:
    return len(layout.added) + len(BYTE_ALPHABET) + len({left + right for left, right in merges})


def assemble(skeleton: Spec, layout: Layout, merges: list[tuple[str, str]], donor: Json | None = None) -> Json:
    """A format 1.0 tokenizer.json. A `donor` supplies the steps that its merges were learned with."""
    taken = {token["id"] for token in layout.added.values()}
    learned = dict.fromkeys([*(BYTE_ALPHABET[byte] for byte in range(256)), *map("".join, merges)])
    vocab = dict(zip(learned, (id for id in count() if id not in taken), strict=False))
    # An added token's id binds only through the model's vocabulary, or by following its last entry.
    last = max(vocab.values())
    vocab |= {content: token["id"] for content, token in layout.added.items() if token["id"] < last}
    steps = {name: skeleton.stored.get(name) or (donor or {}).get(name) for name in ("normalizer", "pre_tokenizer")}
    return {
        "version": "1.0",
        "added_tokens": list(layout.added.values()),
        "normalizer": steps["normalizer"],
        "pre_tokenizer": steps["pre_tokenizer"] or BYTE_LEVEL,
        "post_processor": skeleton.stored.get("post_processor"),
        "decoder": BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "vocab": dict(sorted(vocab.items(), key=lambda item: item[1])),
            "merges": [list(merge) for merge in merges],
        },
    }


def with_vocabulary(skeleton: Spec, tokenizer: Json, vocab_size: int | None) -> Spec:
    """The skeleton's files, with this as their tokenizer.json. `vocab_size` overrides theirs."""
    by_kind = dict(skeleton.files.by_kind)
    by_kind[TOKENIZER] = replace(by_kind.get(TOKENIZER, File(TOKENIZER, {})), data=tokenizer)
    for kind in (CONFIG, MODEL):
        if vocab_size and "vocab_size" in skeleton.files.data(kind):
            by_kind[kind] = replace(by_kind[kind], data=by_kind[kind].data | {"vocab_size": vocab_size})
    merged = Spec.merge(replace(skeleton.files, by_kind=by_kind, slow_vocabularies=[]))
    return replace(merged, mistyped=skeleton.mistyped + merged.mistyped)
