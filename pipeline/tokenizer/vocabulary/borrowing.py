"""Give a skeleton the vocabulary of another tokenizer, the *donor*, as `tokenizer.vocabulary=PATH` asks.

A model may have been trained with the donor, so a donor's token keeps its id unless the skeleton claims that id:

1. If the donor has every token of the skeleton, with the id that it declares, the donor is used as it is.
2. If a smaller size is asked for, the entries of the last merges are left out.
3. The skeleton's tokens get the ids that it declares, and the donor's tokens keep theirs where those are still free.
4. The rest take the lowest free ids: first the donor's tokens that had to give way, and then the skeleton's new ones.

For example, with GPT-2's 50,257 entries, a skeleton that declares <s> as 0 and names <|user|> without an id:

    0     1 to 50256    50257   50258
    <s>   as in GPT-2   !       <|user|>

Only a byte-level BPE is cut or renumbered. Any other donor is used as it is if it would need that, and validation
reports what does not fit.
"""

from dataclasses import replace
from itertools import count

from pipeline.errors import TokenizerError, some
from pipeline.progress import log
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.spec import COMPONENTS, Spec, in_order_of_id
from pipeline.tokenizer.vocabulary.appending import new_added_token, pin_added_tokens, with_room_for
from pipeline.tokenizer.vocabulary.layout import assign_ids, with_vocabulary


def borrow(skeleton: Spec, donor: Spec, vocab_size: int | None) -> Spec:
    """Return the skeleton with the donor's vocabulary. `vocab_size` is the size that it must have, if any."""
    _require_usable(donor)
    unchanged = with_vocabulary(skeleton, _combine(skeleton, donor), vocab_size)
    if _fits(skeleton, unchanged, vocab_size):
        return unchanged

    size = vocab_size or _smaller_declared_size(skeleton, donor)
    ids = _combined_ids(skeleton, donor, _tokens_that_fit(skeleton, donor, size), size)
    keeps_every_id = donor.vocab.items() <= ids.items()
    can_be_renumbered = donor.model_type == "BPE" and donor.byte_level and not donor.has_subword_affixes
    if not keeps_every_id and not can_be_renumbered:
        log.warning(
            "The ids of %s do not fit %s, and only a byte-level BPE can be renumbered. "
            "Borrow one of those, or set tokenizer.vocabulary=train.",
            donor.files.origin,
            skeleton.files.origin,
        )
        return unchanged
    _require_filled(skeleton, donor, ids, size)

    tokenizer = _with_ids(skeleton, donor, ids)
    if keeps_every_id:
        new_tokens = [new_added_token(donor, token, id) for token, id in ids.items() if token not in donor.vocab]
    else:
        _warn_of_changes(skeleton, donor, ids)
        new_tokens = []  # they are listed for the donor's model, which no longer fits
        tokenizer["post_processor"] = skeleton.stored.get("post_processor")  # the donor's has its old ids in it
    spec = with_vocabulary(skeleton, pin_added_tokens(tokenizer), vocab_size)
    by_kind = with_room_for(spec.files.by_kind, max(ids.values()) + 1)
    return Spec.merge(replace(spec.files, by_kind=by_kind, new_tokens=sorted(new_tokens)))


def _require_usable(donor: Spec) -> None:
    if donor.can_encode:
        return
    sentences = [f"tokenizer.vocabulary={donor.files.origin} has no usable vocabulary."]
    sentences += [f"{file.name} {file.problem}." for file in donor.files.by_kind.values() if file.problem]
    raise TokenizerError(
        " ".join(sentences), "Name a tokenizer that passes `tokenmill validate`, or use tokenizer.vocabulary=train."
    )


def _combine(skeleton: Spec, donor: Spec) -> Json:
    """Return the donor's tokenizer.json, with the skeleton's steps and further added tokens where it has any."""
    skeleton_steps = {name: skeleton.stored[name] for name in COMPONENTS if skeleton.stored.get(name)}
    skeleton_tokens = skeleton.stored.get("added_tokens") or []
    new_tokens = [token for token in skeleton_tokens if token["content"] not in donor.vocab]
    return donor.effective | skeleton_steps | {"added_tokens": donor.effective["added_tokens"] + new_tokens}


def _fits(skeleton: Spec, candidate: Spec, vocab_size: int | None) -> bool:
    """Return whether the candidate loads, has the size that is asked for, and has the skeleton's tokens and ids."""
    if candidate.load_error is not None:
        return False
    if vocab_size and vocab_size != candidate.size:
        return False
    for content, token in skeleton.declared.items():
        if content not in candidate.vocab:
            return False
        if token["id"] is not None and token["id"] != candidate.vocab[content]:
            return False
    return True


def _smaller_declared_size(skeleton: Spec, donor: Spec) -> int | None:
    """Return the skeleton's `vocab_size` if the donor must be cut to it. An embedding may well have spare rows."""
    declared = skeleton.declared_size()
    return declared.size if declared and declared.size < donor.size else None


def _tokens_that_fit(skeleton: Spec, donor: Spec, size: int | None) -> set[str]:
    """Return the tokens of the result: all of the skeleton's, and as many of the donor's as there is room for."""
    tokens = {*skeleton.declared, *donor.vocab}
    if size is None or max(len(tokens), donor.size) <= size:
        return tokens
    assign_ids(skeleton, size)  # only a check: it raises if not even the bytes and the skeleton's tokens fit
    merged_entries = dict.fromkeys(map("".join, donor.merges.pairs()))
    # The bytes are needed wherever they stand. Added tokens and other entries without a merge stay if their id does.
    characters = [token for token in donor.model_vocab if len(token) == 1]
    unmerged = [token for token, id in donor.vocab.items() if id < size and token not in merged_entries]
    by_priority = dict.fromkeys([*skeleton.declared, *characters, *unmerged, *merged_entries])
    return set(list(by_priority)[:size])


def _combined_ids(skeleton: Spec, donor: Spec, tokens: set[str], size: int | None) -> dict[str, int]:
    """Return the id of each token: the declared one, or else the donor's, or else the lowest that is free."""
    ids = {content: token["id"] for content, token in skeleton.declared.items() if token["id"] is not None}
    declared_ids = set(ids.values())
    for token, id in donor.vocab.items():
        is_free = id not in declared_ids and (size is None or id < size)
        if token in tokens and is_free:
            ids.setdefault(token, id)

    used_ids = set(ids.values())
    free_ids = (id for id in count() if id not in used_ids)
    for token in [*sorted(donor.vocab, key=donor.vocab.__getitem__), *skeleton.declared]:
        if token in tokens and token not in ids:
            ids[token] = next(free_ids)
    return ids


def _require_filled(skeleton: Spec, donor: Spec, ids: dict[str, int], size: int | None) -> None:
    """Raise if the skeleton's size, or an id that it declares, lies beyond what the tokens can fill."""
    wanted_size = max(size or 0, max(ids.values()) + 1)
    if wanted_size > max(len(ids), donor.size):
        raise TokenizerError(
            f"{donor.files.origin} fills only {len(ids):,} of the {wanted_size:,} entries of {skeleton.files.origin}.",
            f"Borrow a larger vocabulary, train one, or set train.vocab_size={len(ids)} and declare no id beyond it.",
        )


def _with_ids(skeleton: Spec, donor: Spec, ids: dict[str, int]) -> Json:
    """Return the combined tokenizer.json with just these tokens, and these ids."""
    tokenizer = _combine(skeleton, donor)
    added = {}
    for content, token in (donor.added | skeleton.declared).items():
        if content in ids:
            added[content] = token | {"id": ids[content]}
    model = dict(tokenizer["model"])
    if isinstance(model["vocab"], dict):
        entries = sorted(donor.model_vocab.keys() & ids.keys(), key=ids.__getitem__)
        model["vocab"] = {token: ids[token] for token in entries}
        if len(entries) < len(donor.model_vocab):
            model["merges"] = [merge for merge in donor.merges.pairs() if {*merge, "".join(merge)} <= ids.keys()]
    return tokenizer | {"added_tokens": list(in_order_of_id(added).values()), "model": model}


def _warn_of_changes(skeleton: Spec, donor: Spec, ids: dict[str, int]) -> None:
    moved = [token for token, id in donor.vocab.items() if ids.get(token, id) != id]
    left_out_count = len(donor.vocab.keys() - ids.keys())
    changes = []
    if moved:
        changes.append(f"these tokens get other ids: {some(map(repr, moved))}")
    if left_out_count:
        changes.append(f"{left_out_count:,} of its {len(donor.vocab):,} entries are left out")
    log.warning(
        "The vocabulary of %s is renumbered to fit %s: %s. A model that was trained with the original no longer fits.",
        donor.files.origin,
        skeleton.files.origin,
        ", and ".join(changes),
    )
