"""Give a skeleton the vocabulary of another tokenizer, the *donor*, as `tokenizer.vocabulary=PATH` asks.

1. Put the donor's vocabulary into the skeleton as it is. If every token of the skeleton then has the id that it
   declares, and the size is right, that is the result, and the donor's ids are kept.
2. Otherwise take only the donor's merges, and lay them out around the skeleton's tokens as training would. The ids then
   differ from the donor's, so a model that was trained with the donor no longer fits, and the user is warned.

Only a byte-level BPE can be renumbered. Any other donor is used as it is, and validation reports what does not fit.
"""

from pipeline.errors import TokenizerError
from pipeline.progress import log
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.layout import assemble, assign_ids, select_merges, with_vocabulary
from pipeline.tokenizer.spec import COMPONENTS, Spec


def borrow(skeleton: Spec, donor: Spec, vocab_size: int | None) -> Spec:
    """Return the skeleton with the donor's vocabulary. `vocab_size` is the size that the user asks for, if any."""
    _require_usable(donor)
    with_donor_ids = with_vocabulary(skeleton, _combine(skeleton, donor), vocab_size)
    if _fits(skeleton, with_donor_ids, vocab_size):
        return with_donor_ids
    if donor.model_type == "BPE" and donor.byte_level and not donor.has_subword_affixes:
        return _renumber(skeleton, donor, vocab_size)
    log.warning(
        "The ids of %s do not fit %s, and only a byte-level BPE can be renumbered. "
        "Borrow one of those, or set tokenizer.vocabulary=train.",
        donor.files.origin,
        skeleton.files.origin,
    )
    return with_donor_ids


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
    if vocab_size not in (None, candidate.size):
        return False
    for content, token in skeleton.declared.items():
        if content not in candidate.vocab or token["id"] not in (None, candidate.vocab[content]):
            return False
    return True


def _renumber(skeleton: Spec, donor: Spec, vocab_size: int | None) -> Spec:
    layout = assign_ids(skeleton, vocab_size)
    merges = select_merges(layout, donor.merges.pairs(), layout.size)
    size = layout.size_with(merges)
    if layout.size is not None and size < layout.size:
        raise TokenizerError(
            f"{donor.files.origin} fills only {size:,} of the {layout.size:,} entries of {skeleton.files.origin}.",
            f"Borrow a larger vocabulary, train one, or set train.vocab_size={size}.",
        )
    log.warning(
        "The vocabulary of %s is renumbered around the tokens that %s declares, and has %s entries where it had %s. "
        "Its ids differ from the original's, so a model that was trained with the original cannot use them.",
        donor.files.origin,
        skeleton.files.origin,
        f"{size:,}",
        f"{donor.size:,}",
    )
    return with_vocabulary(skeleton, assemble(skeleton, layout, merges, donor.effective), vocab_size)
