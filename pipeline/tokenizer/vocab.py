"""Give a config that has no vocabulary a byte-level BPE around the tokens that it declares: learned, or borrowed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise

from pipeline.errors import TokenizerError, some
from pipeline.progress import log
from pipeline.tokenizer.files import CONFIG, MODEL, TOKENIZER, File, Json
from pipeline.tokenizer.spec import COMPONENTS, Spec
from pipeline.tokenizer.template import steps
from pipeline.tokenizer.token_text import BYTE_ALPHABET, to_alphabet

DEFAULT_SIZE = 32_000
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
# How the ByteLevel pre-tokenizer splits text.
_GPT2_SPLIT = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPARE_MERGES = 64  # an entry that spells an added token is left out


@dataclass(frozen=True)
class Layout:
    """The added tokens with their final ids, and the size that the config asks for, if any."""

    added: dict[str, Json]
    size: int | None

    def merges_needed(self, size: int) -> int:
        return size - len(self.added) - len(BYTE_ALPHABET)


def assign_ids(skeleton: Spec, vocab_size: int | None) -> Layout:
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
    known = set(BYTE_ALPHABET.values())
    kept = []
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
    merged = Spec.merge(replace(skeleton.files, by_kind=by_kind, slow_vocabularies={}))
    return replace(merged, mistyped=skeleton.mistyped + merged.mistyped)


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
    """Learn a byte-level BPE with rustbpe, which is deterministic.

    gigatoken's trainer slows down with the square of the number of tied pairs: it takes minutes for a
    large vocabulary from a small corpus, where this takes seconds.
    """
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


def borrow(skeleton: Spec, donor: Spec, vocab_size: int | None) -> Spec:
    """Keep the donor's ids if they fit the config. Otherwise renumber its merges as training would.

    Only a byte-level BPE can be renumbered. With any other donor, validation reports the misfit.
    """
    if not donor.has_vocabulary or isinstance(donor.loaded, str):
        problems = [f"{file.name} {file.problem}" for file in donor.files.by_kind.values() if file.problem]
        raise TokenizerError(
            f"tokenizer.vocabulary={donor.files.origin} has no usable vocabulary. {'; '.join(problems)}",
            "Name a tokenizer that passes `tokenmill validate`, or use tokenizer.vocabulary=train.",
        )
    own = {name: skeleton.stored[name] for name in COMPONENTS if skeleton.stored.get(name)}
    extra = [token for token in skeleton.stored.get("added_tokens") or [] if token["content"] not in donor.vocab]
    tokenizer = donor.effective | own | {"added_tokens": donor.effective["added_tokens"] + extra}
    unchanged = with_vocabulary(skeleton, tokenizer, vocab_size)
    if _fits(skeleton, unchanged, vocab_size):
        return unchanged
    if not _renumberable(donor):
        log.warning(
            "the ids of %s do not fit %s, and only a byte-level BPE can be renumbered: borrow one of those, or train",
            donor.files.origin,
            skeleton.files.origin,
        )
        return unchanged
    layout = assign_ids(skeleton, vocab_size)
    merges = select_merges(layout, donor.merges.pairs(), layout.size)
    size = entries(layout, merges)
    if layout.size is not None and size < layout.size:
        raise TokenizerError(
            f"{donor.files.origin} fills only {size:,} of the {layout.size:,} entries of {skeleton.files.origin}.",
            f"Borrow a larger vocabulary, train one, or set train.vocab_size={size}.",
        )
    log.warning(
        "%s is renumbered around the tokens that %s declares, to %s entries from %s: its ids differ",
        donor.files.origin,
        skeleton.files.origin,
        f"{size:,}",
        f"{donor.size:,}",
    )
    return with_vocabulary(skeleton, assemble(skeleton, layout, merges, donor.effective), vocab_size)


def _fits(skeleton: Spec, merged: Spec, vocab_size: int | None) -> bool:
    if isinstance(merged.loaded, str) or vocab_size not in (None, merged.size):
        return False
    return all(
        content in merged.vocab and token["id"] in (None, merged.vocab[content])
        for content, token in skeleton.declared.items()
    )


def _renumberable(donor: Spec) -> bool:
    affixes = donor.model.get("continuing_subword_prefix") or donor.model.get("end_of_word_suffix")
    return donor.model_type == "BPE" and donor.byte_level and not affixes
