"""Rules on whether text survives the tokenizer. Most of them encode the probes, and look at what comes back.

Text can be damaged on the way in, which spoils the ids, or only on the way out, which does not. To tell the two apart,
the ids are turned back into text in two ways: by the tokenizer's decoder (`_decoded`), and by simply joining the text
of each token (`_text_of_tokens`). If only the first is wrong, the decoder is to blame.
"""

import unicodedata
from collections.abc import Iterator

from pipeline.errors import plural, some
from pipeline.tokenizer.byte_alphabet import UTF8_BYTES, from_alphabet, to_alphabet
from pipeline.tokenizer.files import CONFIG, TOKENIZER
from pipeline.tokenizer.library import try_encode
from pipeline.tokenizer.probes import SCRIPT_PROBES, WHITESPACE_PROBES
from pipeline.tokenizer.reachability import Cause, Unreachable, unreachable_entries
from pipeline.tokenizer.spec import Spec
from pipeline.validation.rule import Occurrence, Problem, Subject, one_problem, quoted, rule

# Up to this share of a sound vocabulary has merges that never apply. Gemma has one such entry in 256,000.
_SHARE_OF_STRAYS = 0.0001
_REASON_OF_CAUSE = {
    Cause.NO_MERGE: "no merge makes them",
    Cause.MERGE_PREEMPTED: "earlier merges always take their letters first",
    Cause.TEXT_TAKEN: "the normalizer, the pre-tokenizer or another token always takes their text first",
}
# How much of an entry's text a message shows.
_SHOWN_CHARACTERS = 12


@rule("warning", "Use a byte-level tokenizer for code, or for any text whose layout matters.", needs_vocabulary=True)
def whitespace_lost(subject: Subject) -> list[Problem]:
    """Spaces, tabs, newlines or indentation do not survive encoding and decoding."""
    occurrences: list[Occurrence] = []
    for name, text in WHITESPACE_PROBES.items():
        result = _round_trip(subject, text)
        # A space that is put in front of the whole text is a convention, and not a loss.
        if text in (result, result.removeprefix(" ")):
            continue
        if text == _text_of_tokens(subject, text).removeprefix(" "):  # the ids have it, and only the decoder loses it
            continue
        # Every probe that fails is named, and only the first is also quoted.
        detail = name if occurrences else f"{name} ({text!r} becomes {result!r})"
        occurrences.append(Occurrence(TOKENIZER, "pre_tokenizer", detail))
    return one_problem(occurrences, "Encoding and decoding loses some whitespace")


@rule("warning", "Add the missing bytes to the vocabulary, or clean them out of the corpus.", needs_vocabulary=True)
def bytes_dropped(subject: Subject) -> Iterator[Problem]:
    """Some bytes have no token, and no unk token takes their place. They vanish from the text without a trace."""
    spec = subject.spec
    # Only a BPE model drops what it cannot encode. The others give unk, or fail.
    if spec.model_type != "BPE" or subject.token_text.unk_id() is not None:
        return
    dropped = subject.token_text.missing_bytes()
    if dropped and not spec.byte_level:
        # A model of characters needs no token for a byte if it has the characters. So try them.
        dropped = _bytes_that_vanish(spec)
    if dropped:
        names = some((f"0x{byte:02X}" for byte in dropped), 8)
        yield Problem(TOKENIZER, "model.vocab", f"These bytes have no token, and vanish from any text: {names}.")


@rule(
    "info",
    "Check that the corpus is in scripts that the tokenizer keeps. After a run, stats.json says how much was lost.",
    needs_vocabulary=True,
)
def text_altered(subject: Subject) -> list[Problem]:
    """Some scripts or bytes do not survive encoding: they are put in lower case, lose their accents, or become unk."""
    probes = dict(SCRIPT_PROBES)
    bytes_are_reported_elsewhere = subject.spec.byte_level and subject.token_text.missing_bytes()  # by bytes-dropped
    if not bytes_are_reported_elsewhere:
        probes["some single bytes"] = " ".join(map(_character_with, UTF8_BYTES))
    occurrences = []
    for name, text in probes.items():
        # Whitespace has a rule of its own, and NFC only writes the same characters in another way.
        acceptable = (_without_whitespace(text), _without_whitespace(unicodedata.normalize("NFC", text)))
        if _without_whitespace(_round_trip(subject, text)) not in acceptable:
            occurrences.append(Occurrence(TOKENIZER, "normalizer", name))
    return one_problem(occurrences, "Encoding and decoding changes these kinds of text")


@rule("warning", "Add the decoder that matches the pre-tokenizer.")
def no_decoder(subject: Subject) -> Iterator[Problem]:
    """There is no decoder, so decoding gives raw vocabulary entries. This is only a note if training will add one."""
    if not subject.spec.stored or subject.spec.stored.get("decoder"):
        return
    if subject.awaits_vocabulary:
        yield Problem(TOKENIZER, "decoder", "There is no decoder. Training will add one.", "info")
    else:
        yield Problem(TOKENIZER, "decoder", "There is no decoder, so the ids do not decode to the original text.")


@rule(
    "warning",
    "Use the decoder that matches the pre-tokenizer, and remove added tokens that it misreads.",
    needs_vocabulary=True,
)
def decoder_corrupts_text(subject: Subject) -> list[Problem]:
    """A text is encoded correctly, but the decoder turns its ids into a different text."""
    spec = subject.spec
    if not spec.stored.get("decoder"):
        return []
    occurrences = []
    for text in [*SCRIPT_PROBES.values(), *WHITESPACE_PROBES.values(), *spec.added]:
        decoded = _decoded_by_transformers(spec, text)
        expected = text.strip(" ")
        if decoded.strip(" ") != expected and _text_of_tokens(subject, text).strip(" ") == expected:
            occurrences.append(Occurrence(TOKENIZER, "decoder", f"{text[:30]!r} decodes as {decoded[:30]!r}"))
    return one_problem(occurrences, "The decoder corrupts text")


@rule("warning", "Set lstrip and rstrip to false, unless the model was trained with them.")
def token_eats_whitespace(subject: Subject) -> list[Problem]:
    """An added token has the flag `lstrip` or `rstrip`, so the whitespace beside it is lost wherever it occurs in a
    text."""
    occurrences = []
    for declaration in subject.spec.declarations:
        merged = subject.spec.declared.get(declaration.content, {})
        for flag in ("lstrip", "rstrip"):
            # A flag that a more trusted file has switched off does no harm.
            if declaration.flags.get(flag) and merged.get(flag):
                occurrences.append(Occurrence(declaration.kind, declaration.key, f"{declaration.content!r} ({flag})"))
    return one_problem(occurrences, "These tokens remove the whitespace beside them")


@rule("warning", 'Set "normalized" and "single_word" to false for these tokens.', needs_vocabulary=True)
def special_token_splits(subject: Subject) -> Iterator[Problem]:
    """A special token's string is not recognized directly after a word, even with `encode.special_tokens=match`."""
    spec = subject.spec
    split = [token for token, id in spec.special.items() if id not in try_encode(spec.compiled, f"text{token}")]
    if split:
        message = f"These special tokens are split into pieces when they directly follow a word: {quoted(split)}."
        yield Problem(TOKENIZER, "added_tokens", message)


@rule(
    "warning",
    "For a trained model, change nothing. For a new one, remove these entries, or the step that keeps text from them. "
    "To add entries to a vocabulary, use train.extend.",
    needs_vocabulary=True,
)
def token_unreachable(subject: Subject) -> Iterator[Problem]:
    """Some entries of the vocabulary cannot come out of any text, so a model never learns them. Usually they were
    appended without merges that lead to them. This is only a note in two cases that sound vocabularies have too: the
    normalizer or the pre-tokenizer rules out some ordinary entries, or just a few entries have merges that never
    apply."""
    spec = subject.spec
    unreachable = unreachable_entries(spec)
    preempted_count = sum(entry.cause is Cause.MERGE_PREEMPTED for entry in unreachable)
    preempted_are_strays = preempted_count <= _SHARE_OF_STRAYS * len(spec.vocab)

    def is_defect(entry: Unreachable) -> bool:
        # Someone chose an added token, or a token for whitespace, and expects it to be used.
        if entry.token in spec.added or entry.id in subject.token_text.whitespace:
            return True
        return entry.cause is Cause.NO_MERGE or (entry.cause is Cause.MERGE_PREEMPTED and not preempted_are_strays)

    if defects := list(filter(is_defect, unreachable)):
        yield Problem(TOKENIZER, "model.vocab", _describe_unreachable(subject, defects))
    elif unreachable:
        remedy = "There is nothing to do. Many sound vocabularies have some such entries."
        yield Problem(TOKENIZER, "model.vocab", _describe_unreachable(subject, unreachable), "info", remedy)


def _describe_unreachable(subject: Subject, entries: list[Unreachable]) -> str:
    """Return a sentence for each cause, with the number of its entries and the first few of them."""
    sentences = []
    for cause, reason in _REASON_OF_CAUSE.items():
        examples = []
        for entry in entries:
            if entry.cause is cause:
                text = subject.token_text.of(entry.token)
                ellipsis = "…" if len(text) > _SHOWN_CHARACTERS else ""
                examples.append(f"{entry.id} ({text[:_SHOWN_CHARACTERS]!r}{ellipsis})")
        if examples:
            sentences.append(f"No text gives {len(examples):,} of the entries, because {reason}: {some(examples)}.")
    return " ".join(sentences)


@rule("warning", "Set clean_up_tokenization_spaces to false.")
def cleanup_beside_whitespace_tokens(subject: Subject) -> Iterator[Problem]:
    """The tokenizer has added tokens to keep whitespace, but `clean_up_tokenization_spaces` makes `transformers` delete
    some spaces when it decodes."""
    spec = subject.spec
    whitespace_tokens = [token for token in spec.declared if not token.strip("▁ \t\r\n")]
    if whitespace_tokens and spec.config.get("clean_up_tokenization_spaces"):
        count = plural(len(whitespace_tokens), "added whitespace token")
        message = f"clean_up_tokenization_spaces is true, so decoding deletes spaces, though the tokenizer has {count}."
        yield Problem(CONFIG, "clean_up_tokenization_spaces", message)


def _round_trip(subject: Subject, text: str) -> str:
    """Encode a text, and turn the ids back into text: with the decoder, if there is one."""
    if subject.spec.stored.get("decoder"):
        return _decoded(subject.spec, text)
    return _text_of_tokens(subject, text)


def _decoded(spec: Spec, text: str) -> str:
    return spec.compiled.decode(try_encode(spec.compiled, text), skip_special_tokens=False)


def _decoded_by_transformers(spec: Spec, text: str) -> str:
    """Return the text that `transformers` would decode, whichever version of `tokenizers` is installed here.

    `transformers` uses `tokenizers` 0.23. Two faults of a decoder corrupt the text only with that version, so
    `_decoded` may miss them. This function imitates what that version does in those two cases.
    """
    has_byte_level_decoder = "ByteLevel" in spec.step_types("decoder")
    if text in spec.added:
        if has_byte_level_decoder:  # it takes an added "ü" for the byte that this letter stands for
            return from_alphabet(text).decode("utf-8", "replace")
    elif spec.byte_level and not has_byte_level_decoder:  # nothing turns "Ġ" back into a space
        return to_alphabet(text.encode())
    return _decoded(spec, text)


def _text_of_tokens(subject: Subject, text: str) -> str:
    """Encode a text, and join the text of its tokens without the decoder."""
    spec = subject.spec
    tokens = [spec.compiled.id_to_token(id) or "" for id in try_encode(spec.compiled, text)]
    if spec.byte_level:  # a character may be spread over several tokens, so join their bytes
        return b"".join(map(subject.token_text.bytes_of, tokens)).decode("utf-8", "replace")
    return "".join(map(subject.token_text.of, tokens))


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _bytes_that_vanish(spec: Spec) -> list[int]:
    """Return the bytes for which a character with that byte, between "a" and "b", leaves no id."""
    as_one_word = try_encode(spec.compiled, "ab")
    as_two_words = try_encode(spec.compiled, "a") + try_encode(spec.compiled, "b")
    vanishing = []
    for byte in UTF8_BYTES:
        if try_encode(spec.compiled, f"a{_character_with(byte)}b") in (as_one_word, as_two_words):
            vanishing.append(byte)
    return vanishing


def _character_with(byte: int) -> str:
    """Return a character whose UTF-8 form contains this byte. Its other bytes are any that make it valid."""
    if byte < 0x80:
        utf8 = [byte]
    elif byte < 0xC0:  # a continuation byte
        utf8 = [0xC4, byte]
    elif byte < 0xE0:  # the first of two bytes
        utf8 = [byte, 0x80]
    elif byte < 0xF0:  # the first of three. After 0xE0 or 0xF0, the byte 0x80 would not be valid.
        utf8 = [byte, 0xA4 if byte == 0xE0 else 0x80, 0x80]
    else:
        utf8 = [byte, 0x9F if byte == 0xF0 else 0x80, 0x80, 0x80]
    return bytes(utf8).decode()
