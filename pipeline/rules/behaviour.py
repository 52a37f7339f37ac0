"""Rules that encode and decode probe texts, and look at what comes back."""

import unicodedata
from collections.abc import Iterator

from pipeline.errors import some
from pipeline.rules.rule import Problem, Subject, grouped, quoted, rule
from pipeline.tokenizer.files import CONFIG, TOKENIZER
from pipeline.tokenizer.library import plain_ids
from pipeline.tokenizer.probes import SCRIPT_PROBES, WHITESPACE_PROBES
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import UTF8_BYTES, from_alphabet, to_alphabet


def _round_trip(spec: Spec, text: str) -> str:
    return spec.compiled.decode(plain_ids(spec.compiled, text), skip_special_tokens=False)


def _spelled(subject: Subject, text: str) -> str:
    """What the ids say, with no decoder in between."""
    tokens = [subject.spec.compiled.id_to_token(id) or "" for id in plain_ids(subject.spec.compiled, text)]
    if subject.spec.byte_level:
        data = (token.encode() if token in subject.spec.added else from_alphabet(token) for token in tokens)
        return b"".join(data).decode("utf-8", "replace")
    return "".join(map(subject.token_text.of, tokens))


def _returns(subject: Subject, text: str) -> str:
    return _round_trip(subject.spec, text) if subject.spec.stored.get("decoder") else _spelled(subject, text)


def _ink(text: str) -> str:
    return "".join(text.split())


def _character_with(byte: int) -> str:
    """A character whose UTF-8 form holds the byte."""
    if byte < 0xC0:
        return chr(byte) if byte < 0x80 else bytes([0xC4, byte]).decode()
    second = {0xE0: 0xA4, 0xF0: 0x9F}.get(byte, 0x80)
    return bytes([byte, second, 0x80, 0x80][: 2 if byte < 0xE0 else 3 if byte < 0xF0 else 4]).decode()


@rule("warning", "Use a byte-level tokenizer for code, or for any text whose layout matters.", needs_vocabulary=True)
def whitespace_lost(subject: Subject) -> list[Problem]:
    """Spaces, tabs, newlines or indentation do not survive encoding and decoding."""
    seen: list[tuple[str, str, str]] = []
    for name, text in WHITESPACE_PROBES.items():
        back = _returns(subject, text)
        # A space in front of the whole text is a convention, not a loss.
        if text not in (back, back.removeprefix(" ")) and text != _spelled(subject, text).removeprefix(" "):
            seen.append((TOKENIZER, "pre_tokenizer", f"{name} ({text!r} becomes {back!r})" if not seen else name))
    return grouped(seen, "whitespace is lost in a round trip")


@rule("warning", "Add the missing bytes to the vocabulary, or clean them out of the corpus.", needs_vocabulary=True)
def bytes_dropped(subject: Subject) -> Iterator[Problem]:
    """Some bytes have no token and no unk stands in, so they vanish without a trace."""
    spec = subject.spec
    if spec.model_type != "BPE" or subject.token_text.unk_id() is not None:
        return
    dropped = subject.token_text.missing_bytes()
    if dropped and not spec.byte_level:
        bare = plain_ids(spec.compiled, "ab"), plain_ids(spec.compiled, "a") + plain_ids(spec.compiled, "b")
        dropped = [b for b in UTF8_BYTES if plain_ids(spec.compiled, f"a{_character_with(b)}b") in bare]
    if dropped:
        names = some((f"0x{byte:02X}" for byte in dropped), 8)
        yield Problem(TOKENIZER, "model.vocab", f"text with these bytes loses them silently: {names}")


@rule(
    "info",
    "Check that the corpus is in scripts that the tokenizer keeps; stats.json has the rates.",
    needs_vocabulary=True,
)
def text_altered(subject: Subject) -> list[Problem]:
    """Some scripts or bytes do not come back: they are lower-cased, stripped of accents, or unk."""
    probes = SCRIPT_PROBES | {"some single bytes": " ".join(map(_character_with, UTF8_BYTES))}
    if subject.spec.byte_level and subject.token_text.missing_bytes():
        del probes["some single bytes"]  # bytes-dropped names them
    seen = [
        (TOKENIZER, "normalizer", name)
        for name, text in probes.items()
        if _ink(_returns(subject, text)) not in (_ink(text), _ink(unicodedata.normalize("NFC", text)))
    ]
    return grouped(seen, "text is changed in a round trip")


@rule("warning", "Add the decoder that matches the pre-tokenizer.")
def no_decoder(subject: Subject) -> Iterator[Problem]:
    """There is no decoder, so decoding gives raw vocabulary entries. A note if training adds one."""
    if subject.spec.stored and not subject.spec.stored.get("decoder"):
        if subject.awaits_vocabulary:
            yield Problem(TOKENIZER, "decoder", "there is no decoder; training adds one", "info")
        else:
            yield Problem(TOKENIZER, "decoder", "there is no decoder, so ids do not decode to the text")


@rule(
    "warning",
    "Use the decoder that matches the pre-tokenizer, and remove added tokens that it misreads.",
    needs_vocabulary=True,
)
def decoder_corrupts_text(subject: Subject) -> list[Problem]:
    """The ids spell the text correctly, and decoding them gives something else."""
    spec = subject.spec
    seen = []
    if not spec.stored.get("decoder"):
        return []
    for text in [*SCRIPT_PROBES.values(), *WHITESPACE_PROBES.values(), *spec.added]:
        back = _round_trip(spec, text)
        # `tokenizers` 1.0 forgives two faults that earlier versions, and so `transformers`, do not.
        if text in spec.added and "ByteLevel" in spec.step_types("decoder"):
            back = from_alphabet(text).decode("utf-8", "replace")
        elif text not in spec.added and spec.byte_level and "ByteLevel" not in spec.step_types("decoder"):
            back = to_alphabet(text.encode())
        if back.strip(" ") != text.strip(" ") and _spelled(subject, text).strip(" ") == text.strip(" "):
            seen.append((TOKENIZER, "decoder", f"{text[:30]!r} decodes as {back[:30]!r}"))
    return grouped(seen, "the decoder corrupts text")


@rule("warning", "Set lstrip and rstrip to false, unless the model was trained with them.")
def token_eats_whitespace(subject: Subject) -> list[Problem]:
    """An added token has `lstrip` or `rstrip`, so the whitespace beside it is lost where it matches."""
    seen = [
        (item.kind, item.key, f"{item.content!r} ({flag})")
        for item in subject.spec.declarations
        for flag in ("lstrip", "rstrip")
        if item.flags.get(flag) and subject.spec.declared.get(item.content, {}).get(flag)
    ]
    return grouped(seen, "tokens that swallow the whitespace beside them")


@rule("warning", 'Set "normalized": false and "single_word": false on it.', needs_vocabulary=True)
def special_token_splits(subject: Subject) -> Iterator[Problem]:
    """A special token's string falls into pieces when it follows other text, even in `match` mode."""
    spec = subject.spec
    if split := [t for t, id in spec.special.items() if id not in plain_ids(spec.compiled, f"text{t}")]:
        yield Problem(TOKENIZER, "added_tokens", f"split into pieces directly after a word: {quoted(split)}")


@rule(
    "warning",
    "For a trained model, change nothing. For a new one, remove the tokens or the step that pre-empts them.",
    needs_vocabulary=True,
)
def whitespace_token_unreachable(subject: Subject) -> Iterator[Problem]:
    """No text produces a whitespace token: a normalizer, the pre-tokenizer or another token gets there first."""
    spec = subject.spec
    lost = []
    for id, text in subject.token_text.whitespace.items():
        token = spec.compiled.id_to_token(id) or ""
        if token not in spec.added and (len(text) == 1 or token.startswith("<0x")):
            continue  # the alphabet is there for completeness
        contexts = (text, text[1:], f"a{text}", f"a{text}b", f"a{text} b", f"{text}\tb", f"{text}1")
        if not any(id in plain_ids(spec.compiled, context) for context in contexts):
            lost.append(f"{id} ({text[:12]!r}{'…' if len(text) > 12 else ''})")
    if lost:
        yield Problem(TOKENIZER, "model.vocab", f"whitespace tokens that no probe produced: {some(lost)}")


@rule("warning", "Set clean_up_tokenization_spaces to false.")
def cleanup_beside_whitespace_tokens(subject: Subject) -> Iterator[Problem]:
    """`clean_up_tokenization_spaces` deletes spaces on decoding, in a tokenizer built to keep them."""
    spec = subject.spec
    runs = [token for token in spec.declared if not token.strip("▁ \t\r\n")]
    if runs and spec.config.get("clean_up_tokenization_spaces"):
        message = f"clean_up_tokenization_spaces is true beside {len(runs)} added whitespace tokens"
        yield Problem(CONFIG, "clean_up_tokenization_spaces", message)
