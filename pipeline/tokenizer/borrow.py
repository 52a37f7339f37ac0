"""Take the vocabulary of another tokenizer for a config that has none."""

from pipeline.errors import TokenizerError
from pipeline.progress import log
from pipeline.tokenizer.assemble import assemble, entries, lay_out, select_merges, with_vocabulary
from pipeline.tokenizer.spec import COMPONENTS, Spec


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
    layout = lay_out(skeleton, vocab_size)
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
