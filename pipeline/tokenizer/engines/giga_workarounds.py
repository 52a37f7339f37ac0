"""Keep gigatoken exact where it lacks a feature of `tokenizers`, or behaves differently.

There are three kinds of workaround. Each is a method of `Workarounds`, whose docstring has an input that needs it.

1. Change the copy of tokenizer.json that gigatoken loads (`adapted_tokenizer`).
2. Name strings that need fallback, so that the reference encodes the text around them (`fallback_finder`).
3. Name characters that need fallback (`_needs_fallback`).

To send too much text to the reference costs only time, and to send too little gives wrong ids. So every test here
errs on the side of fallback.
"""

import string
import unicodedata

import ahocorasick_rs

from pipeline.tokenizer.byte_alphabet import BYTE_ALPHABET
from pipeline.tokenizer.declarations import FLAGS
from pipeline.tokenizer.engines.fallback import FallbackFinder
from pipeline.tokenizer.engines.families import STARCODER, split_of
from pipeline.tokenizer.files import Json
from pipeline.tokenizer.library import IS_OLD
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# The engine joins the texts of a batch with this code point. Unicode never assigns it, so real text hardly has it.
SEPARATOR = "\U0010fffe"
# Unicode's category for a code point that is not assigned.
_UNASSIGNED = "Cn"


class Workarounds:
    """The workarounds that one tokenizer needs in one mode of `special_tokens`."""

    def __init__(self, spec: Spec, special_tokens: str) -> None:
        self._spec = spec
        # The added tokens that must be found in a text. gigatoken always matches the tokens that it is given, so
        # "text" mode is achieved by not giving it the special ones.
        self.matched_tokens = spec.matched_tokens(special_tokens)
        self._supported_tokens = self._find_supported_tokens()
        self.supports_every_matched_token = len(self._supported_tokens) == len(self.matched_tokens)

        ids_after_added_tokens = [token["id"] + 1 for token in spec.added.values()]
        self.separator_id: int = max([spec.model_size, *ids_after_added_tokens])

        self._missing_bytes = set(TokenText.of_spec(spec).missing_bytes())
        self._isolates_digits = split_of(spec) == STARCODER
        self._has_nfc = "NFC" in spec.step_types("normalizer")
        # NFC never makes a space, a tab or a line break, so tokens that consist of those do not count.
        normalized_tokens = [content for content, token in self.matched_tokens.items() if token["normalized"]]
        self._matches_after_nfc = self._has_nfc and any(content.strip(" \t\r\n") for content in normalized_tokens)

    # 1. Changes to tokenizer.json

    def adapted_tokenizer(self) -> Json:
        """Return the tokenizer.json for gigatoken to load."""
        tokenizer: Json = self._spec.effective | {"post_processor": None}
        added_ids = {content: token["id"] for content, token in self._supported_tokens.items()}
        added_ids[SEPARATOR] = self.separator_id
        if self._isolates_digits:
            added_ids = self._digits_as_added_tokens() | added_ids
            byte_level_step = self._spec.steps("pre_tokenizer")[-1]
            tokenizer["pre_tokenizer"] = byte_level_step
        if self._missing_bytes:
            vocab = self._spec.model_vocab | self._fillers_for_missing_bytes()
            tokenizer["model"] = tokenizer["model"] | {"vocab": vocab}
        no_flags = dict.fromkeys(FLAGS, False)
        tokenizer["added_tokens"] = [no_flags | {"id": id, "content": content} for content, id in added_ids.items()]
        return tokenizer

    def _find_supported_tokens(self) -> dict[str, Json]:
        """Return the matched tokens that gigatoken finds in just the same way as `tokenizers`.

        gigatoken has none of the flags of an added token. For example, RoBERTa's `<mask>` has `lstrip`, and so takes
        the space of "a <mask>" along.

        `tokenizers` also searches in two passes: the raw text first, and then the normalized text for the tokens that
        are `normalized`. With a normalized "ab" and a raw "bcd", it finds "bcd" in "abcd". gigatoken has one pass and
        would find "ab". So it gets the tokens of one pass only: of the second, if there are any.
        """
        candidates = {}
        for content, token in self.matched_tokens.items():
            if token["lstrip"] or token["rstrip"] or token["single_word"]:
                continue
            if not unicodedata.is_normalized("NFC", content):
                continue
            if token["normalized"] and not self._spec.byte_level:  # SentencePiece's normalizer can change the token
                continue
            candidates[content] = token
        second_pass = {content: token for content, token in candidates.items() if token["normalized"]}
        return second_pass or candidates

    def _digits_as_added_tokens(self) -> dict[str, int]:
        """Stand in for the Digits step, which gigatoken lacks, and with which StarCoder splits "12" into "1" and "2".

        An added token splits the text around it in the same way.
        """
        return {digit: self._spec.model_vocab[digit] for digit in string.digits}

    def _fillers_for_missing_bytes(self) -> dict[str, int]:
        """Return entries for the bytes that the vocabulary lacks, as SmolLM2's lacks 0x04.

        gigatoken refuses such a vocabulary. The new ids never come out, since text with those bytes needs fallback.
        """
        first_free_id = self.separator_id + 1
        return {BYTE_ALPHABET[byte]: id for id, byte in enumerate(self._missing_bytes, first_free_id)}

    # 2. Strings that need fallback

    def fallback_finder(self) -> FallbackFinder:
        """Return the finder of all the strings and characters on which gigatoken may differ."""
        # A text that contains the separator would come back as two rows.
        strings = {SEPARATOR} | self._strings_of_unsupported_tokens()
        # The test of characters is never applied to ASCII, so missing ASCII bytes are looked for as strings.
        strings |= {chr(byte) for byte in self._missing_bytes if byte < 0x80}
        # A SentencePiece tokenizer has all bytes and reads no Unicode table, so no character needs fallback there.
        return FallbackFinder(strings, self._needs_fallback if self._spec.byte_level else None)

    def _strings_of_unsupported_tokens(self) -> set[str]:
        """Return the strings of the added tokens that affect the ids, and that gigatoken is not given.

        In "text" mode a special token is not matched, but it can still hide a token that is. With a special "<s>" and
        an ordinary "s>", `tokenizers` finds "<s>" in a text, passes over it, and so never sees "s>".
        """
        unmatched = [content for content in self._spec.added if content not in self.matched_tokens]
        strings = _overlapping(unmatched, list(self.matched_tokens))
        strings |= self.matched_tokens.keys() - self._supported_tokens.keys()
        return strings | {unicodedata.normalize("NFC", content) for content in strings}

    # 3. Characters that need fallback

    def _needs_fallback(self, character: str) -> bool:
        return (
            _is_newer_than_python(character)
            or self._may_form_a_token_under_nfc(character)
            or self._is_unknown_to_old_nfc(character)
            or self._has_a_missing_byte(character)
            or self._is_a_digit_without_added_token(character)
        )

    def _may_form_a_token_under_nfc(self, character: str) -> bool:
        """Return whether NFC could turn this character into part of an added token that the raw text does not show.

        For example, "e" followed by U+0301 becomes "é", which a normalized token may contain.
        """
        return self._matches_after_nfc and _may_change_under_nfc(character)

    def _is_unknown_to_old_nfc(self, character: str) -> bool:
        """Return whether the NFC of `tokenizers` 0.23, which has older tables, may treat this character differently.

        For example, it does not reorder the mark U+07FD before U+0334. The only older tables that Python has are those
        of Unicode 3.2, so every character that came later counts.
        """
        if not (self._has_nfc and IS_OLD):
            return False
        is_recent = unicodedata.ucd_3_2_0.category(character) == _UNASSIGNED
        return is_recent and (_may_change_under_nfc(character) or bool(unicodedata.decomposition(character)))

    def _has_a_missing_byte(self, character: str) -> bool:
        """Return whether the vocabulary lacks one of its bytes. `tokenizers` drops it, and gigatoken gives a filler."""
        return not self._missing_bytes.isdisjoint(character.encode())

    def _is_a_digit_without_added_token(self, character: str) -> bool:
        """Return whether this is a digit like "²" or "٣". The Digits step isolates those too, and we only 0 to 9."""
        return self._isolates_digits and unicodedata.category(character).startswith("N")


def _is_newer_than_python(character: str) -> bool:
    """Return whether Python's Unicode tables lack the character.

    The two libraries have the tables of different Unicode versions, both newer than Python's. So one may take a recent
    character for a letter while the other does not, and they would split the text differently.
    """
    return unicodedata.category(character) == _UNASSIGNED


def _may_change_under_nfc(character: str) -> bool:
    """Return whether NFC may replace the character, move it, or combine it with the one before it."""
    is_mark = unicodedata.category(character).startswith("M")
    is_hangul_jamo = "\u1100" <= character <= "\u11ff"
    return is_mark or is_hangul_jamo or not unicodedata.is_normalized("NFC", character)


def _overlapping(strings: list[str], others: list[str]) -> set[str]:
    """Return the strings that can share characters with one of the others in a text, as "abc" and "bcd" do in "abcd".

    There may be tens of thousands of each, so no step tries all pairs.
    """
    if not strings or not others:
        return set()
    found = set()
    finder_of_strings = ahocorasick_rs.AhoCorasick(strings)
    starts_of_others: set[str] = set()
    ends_of_others: set[str] = set()
    for other in others:
        inside_other = finder_of_strings.find_matches_as_strings(other, overlapping=True)
        found.update(inside_other)
        starts_of_others.update(_starts(other))
        ends_of_others.update(_ends(other))

    finder_of_others = ahocorasick_rs.AhoCorasick(others)
    for text in strings:
        runs_into_other = not starts_of_others.isdisjoint(_ends(text))
        other_runs_into_it = not ends_of_others.isdisjoint(_starts(text))
        contains_other = bool(finder_of_others.find_matches_as_indexes(text))
        if runs_into_other or other_runs_into_it or contains_other:
            found.add(text)
    return found


def _starts(text: str) -> list[str]:
    return [text[:length] for length in range(1, len(text))]


def _ends(text: str) -> list[str]:
    return [text[-length:] for length in range(1, len(text))]
