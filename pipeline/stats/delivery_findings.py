"""Say in plain words what is wrong or strange about a delivery: its losses, its damage and its differences.

These findings come before all others, in that order. Each is about this snapshot alone, so none is repeated later.
"""

import json
from collections.abc import Iterator

from pipeline.errors import plural, some
from pipeline.stats.model import Attention, Damage, Delivery, Deviation, Difference

# The topics of these findings. "change" is the one that earlier releases had in their place.
DELIVERY_TOPICS = ("loss", "damage", "difference", "change")
# So many files get a finding of their own, of each kind. One more finding names the rest.
_MAX_FINDINGS = 3
_MAX_DEVIATIONS = 4
# For each figure: how a message gives its value, and the format of its usual value.
_WORDING = {
    "special_strings": ("{} special-token strings a document", "{:.2g}"),
    "markup": ("markup in {} of the documents", "{:.0%}"),
    "doubled_spaces": ("doubled spaces in {} of the documents", "{:.0%}"),
    "bytes_per_document": ("{} bytes a document", "{:,.0f}"),
    "whitespace_share": ("whitespace share {}", "{:.1%}"),
    "unk_rate": ("unk rate {}", "{:.1%}"),
    "bytes_per_token": ("{} bytes per token", "{:.2f}"),
    "token_mix": ("a mix of tokens at a distance of {}", "{:.2f}"),
}


def delivery_findings(delivery: Delivery) -> list[Attention]:
    return [*_losses(delivery), *_damage(delivery.damage), *_differences(delivery.differences)]


def named(sources: list[str], files: int) -> str:
    """Name a file, or several that were judged as one, of which `sources` are the first."""
    if files == 1:
        return sources[0]
    others = f" and {files - 2:,} more" if files > 2 else ""
    return f"{', '.join(sources[:2])}{others} (small files, taken together)"


def describe_damage(damage: Damage) -> str:
    name = named(damage.sources, damage.files)
    if damage.kind == "truncated":
        return f"{name} is truncated: it had {plural(damage.documents, 'document')}, and now has no bytes."
    what = "have mojibake or replacement characters" if damage.kind == "mojibake" else "are copies of one text"
    return (
        f"In {name}, {damage.damaged:,} of {plural(damage.documents, 'document')} {what} "
        f"({damage.damaged / damage.documents:.0%}, usually {damage.usual:.0%})."
    )


def _losses(delivery: Delivery) -> Iterator[Attention]:
    if not delivery.lost_documents:
        return
    documents = plural(delivery.lost_documents, "document")
    lost = f"{plural(delivery.lost_files, 'file')} and {documents}" if delivery.lost_files else documents
    yield Attention(
        "loss",
        f"The corpus has lost {lost} since the previous snapshot, most from {', '.join(delivery.lost_sources[:3])}.",
        "If that is not meant, restore the files and run again.",
        new=True,
    )


def _damage(damage: list[Damage]) -> Iterator[Attention]:
    advice = "Correct the files, or leave them out with corpus.exclude."
    for found in damage[:_MAX_FINDINGS]:
        example = f" For an example, run this in the output's folder: {found.show}" if found.show else ""
        yield Attention("damage", describe_damage(found), advice + example, new=True)
    if rest := [found.sources[0] for found in damage[_MAX_FINDINGS:]]:
        yield Attention("damage", f"Damaged as well: {some(rest)}.", advice, new=True)


def _differences(differences: list[Difference]) -> Iterator[Attention]:
    advice = "Look for another language, markup, generated text or a faulty export. corpus.exclude leaves a file out."
    for found in differences[:_MAX_FINDINGS]:
        figures = ", ".join(_describe(deviation, found) for deviation in found.deviations[:_MAX_DEVIATIONS])
        verb = "differs" if found.files == 1 else "differ"
        message = f"{named(found.sources, found.files)} {verb} from the earlier files: {figures}."
        if found.risen_tokens:
            tokens = ", ".join(_quoted(token.text) for token in found.risen_tokens)
            message += f" The tokens that rose most are {tokens}."
        yield Attention("difference", message, advice, new=True)
    if rest := [found.sources[0] for found in differences[_MAX_FINDINGS:]]:
        yield Attention("difference", f"Unlike the earlier files as well: {some(rest)}.", advice, new=True)


def _quoted(token: str) -> str:
    """Quote a token, with escapes for line breaks. A lone byte is written with a backslash already, which stays one."""
    return json.dumps(token, ensure_ascii=False).replace("\\\\", "\\")


def _describe(deviation: Deviation, difference: Difference) -> str:
    phrase, number = _WORDING[deviation.figure]
    text = phrase.format(number.format(deviation.value))
    if deviation.figure == "special_strings":
        text += f", such as {' and '.join(difference.special_strings[:2])}"
    return text if deviation.usual is None else f"{text} (usually {number.format(deviation.usual)})"
