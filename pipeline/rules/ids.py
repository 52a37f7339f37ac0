"""Rules on which token has which id."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from pipeline.errors import plural, some
from pipeline.rules.rule import Problem, Subject, grouped, quoted, rule
from pipeline.tokenizer.engines.reference import merged_specials
from pipeline.tokenizer.files import TOKENIZER
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.template import template
from pipeline.tokenizer.token_text import closer_of, marker_pairs, opener_of

_LEAST_SERIES = 3


@rule("error", "Write the token's real string, or null for none.")
def malformed_special_token(subject: Subject) -> list[Problem]:
    """A special token is empty, or is the printed form of a Python object."""
    seen = [
        (item.kind, item.key, f"{item.key} is {item.content[:40]!r}")
        for item in subject.spec.declarations
        if not item.content or item.content.startswith(("AddedToken(", "{'content'", '{"content"'))
    ]
    return grouped(seen, "empty or malformed tokens")


@rule("error", "Add the token to tokenizer.json, or correct its spelling in the config.", needs_vocabulary=True)
def special_token_not_in_vocabulary(subject: Subject) -> list[Problem]:
    """A config names a token that the vocabulary lacks. `transformers` would append it silently, at
    an id that the model has never seen. One declared with the next free id is appended here too."""
    spec = subject.spec
    seen = [
        (item.kind, item.key, repr(item.content) + (f" (declared as id {item.id})" if item.id is not None else ""))
        for item in spec.declarations
        if item.content and item.content not in spec.vocab
    ]
    return grouped(seen, f"not among the {len(spec.vocab):,} entries of the vocabulary")


@rule("error", "Name a token of the vocabulary as the model's unk token.", needs_vocabulary=True)
def unk_token_missing(subject: Subject) -> Iterator[Problem]:
    """The model needs an unk token for text that it cannot spell, and has none in its vocabulary."""
    spec = subject.spec
    unk = model_unk(subject.spec.stored)
    # A BPE model that names no unk token drops such text instead: see bytes-dropped.
    if unk not in spec.model_vocab and (unk or spec.model_type != "BPE") and subject.token_text.missing_bytes():
        yield Problem(TOKENIZER, "model", f"the {spec.model_type} model's unk token, {unk!r}, is not in its vocabulary")


@rule("error", "Make the ids agree in every file. Added tokens must follow the vocabulary without a gap.")
def declared_id_mismatch(subject: Subject) -> list[Problem]:
    """A file declares an id that is not the one the token gets. `tokenizers` renumbers silently."""
    spec = subject.spec
    real = {content: token["id"] for content, token in spec.declared.items()}
    verb = "is also declared as"
    if spec.has_vocabulary and not isinstance(spec.loaded, str):
        real = spec.vocab
        verb = "loads as"
    seen = [
        (item.kind, item.key, f"{item.content!r} is declared as {item.id} and {verb} {real[item.content]}")
        for item in spec.declarations
        if item.id is not None and real.get(item.content, item.id) != item.id
    ]
    return grouped(seen, "declared ids do not hold")


@rule("error", "Give each token an id of its own. Retrain with the special tokens reserved, if need be.")
def duplicate_id(subject: Subject) -> list[Problem]:
    """Two tokens share an id, so the id is ambiguous."""
    spec = subject.spec
    ids = spec.model_vocab | {text: token["id"] for text, token in spec.declared.items() if token["id"] is not None}
    if len(set(ids.values())) == len(ids):
        return []
    tokens = defaultdict(list)
    for token, id in ids.items():
        tokens[id].append(token)
    kind = next((item.kind for item in spec.declarations if item.id is not None), TOKENIZER)
    seen = [
        (kind, "ids", f"{id} is {' and '.join(map(repr, names))}") for id, names in tokens.items() if len(names) > 1
    ]
    return grouped(seen, "ids with more than one token")


@rule("warning", "Size the embedding by the largest id, not by the count of tokens.", needs_vocabulary=True)
def holes_in_ids(subject: Subject) -> Iterator[Problem]:
    """Some ids below the largest have no token, so `len(tokenizer)` is too small for an embedding."""
    used = set(subject.spec.vocab.values())
    if missing := subject.spec.size - len(used):
        holes = some(id for id in range(subject.spec.size) if id not in used)
        yield Problem(TOKENIZER, "model.vocab", f"{plural(missing, 'id')} without a token: {holes}")


@rule("error", "Correct post_processor.special_tokens in tokenizer.json.", waivable=False)
def template_token_mismatch(subject: Subject) -> list[Problem]:
    """A template inserts an id that is not its token's, or a token that it does not define."""
    spec = subject.spec
    real = {text: token["id"] for text, token in spec.declared.items()} | spec.model_vocab
    if spec.has_vocabulary and not isinstance(spec.loaded, str):
        real = spec.vocab
    seen = []
    for piece in template(spec.stored) + template(spec.stored, pair=True):
        if piece.token is not None and piece.id is None:
            seen.append(f"{piece.token!r} is used and not defined")
        elif piece.token is not None and real.get(piece.token) != piece.id:
            seen.append(
                f"{piece.token!r} is inserted as {piece.id}, and its id is {real.get(piece.token, 'undefined')}"
            )
    return grouped([(TOKENIZER, "post_processor", detail) for detail in seen], "the template is wrong")


@rule("error", "Raise vocab_size, and resize the model's embedding to match.")
def id_beyond_vocab_size(subject: Subject) -> Iterator[Problem]:
    """An id has no row in an embedding of the configured `vocab_size`. Only a note if no row can get that id."""
    spec = subject.spec
    declared = subject.spec.declared_size()
    if declared and not (subject.awaits_vocabulary and subject.vocab_size):
        ids = spec.model_vocab | {text: token["id"] or 0 for text, token in spec.declared.items()}
        if beyond := [token for token, id in ids.items() if id >= declared[0]]:
            message = f"vocab_size is {declared[0]}, and ids reach {max(ids.values())}: {quoted(beyond)}"
            framing = (
                {piece.token for piece in subject.framing.pieces}
                if spec.has_vocabulary and not isinstance(spec.loaded, str)
                else None
            )
            idle = {
                text for text, token in spec.declared.items() if token["special"] and text != model_unk(spec.stored)
            }
            if (
                framing is not None
                and not subject.chat
                and subject.encode.special_tokens == "text"
                and set(beyond) <= idle - framing
            ):
                yield Problem(declared[1], "vocab_size", f"{message}, which plain text never becomes", "info")
            else:
                yield Problem(declared[1], "vocab_size", message)


@rule("error", "Use output.dtype=auto.", needs_vocabulary=True, waivable=False)
def id_beyond_dtype(subject: Subject) -> Iterator[Problem]:
    """The largest id does not fit `output.dtype`, and would wrap around."""
    if subject.dtype == "uint16" and subject.spec.dtype() != "uint16":
        yield Problem(TOKENIZER, "model.vocab", f"ids reach {subject.spec.size - 1}, and uint16 ends at 65535")


@rule("error", "Use a token that text does not hold, such as <|pad|>.")
def special_token_is_ordinary_text(subject: Subject) -> list[Problem]:
    """A special token is also ordinary text, such as `!`, so its id means two things."""
    spec = subject.spec
    built = merged_specials(spec) if spec.has_vocabulary and not isinstance(spec.loaded, str) else set()
    seen = [
        (item.kind, item.key, repr(item.content))
        for item in spec.declarations
        if item.content
        and spec.declared[item.content]["special"]
        and (
            item.content in built
            or (len(item.content) == 1 and item.content.isascii() and item.content.isprintable())
            or (item.content.isalpha() and item.content.islower())
        )
    ]
    return grouped(seen, "special tokens that ordinary text produces")


def _gaps(numbers: set[int]) -> list[str]:
    """What is missing from a series that is otherwise consecutive; 2, 4, 8, 16 has no gap."""
    spans = [(low + 1, high - 1) for low, high in pairwise(sorted(numbers)) if high > low + 1]
    if len(numbers) < _LEAST_SERIES or 2 * len(spans) > len(numbers) - 1:
        return []
    return [str(low) if low == high else f"{low} to {high}" for low, high in spans]


def _place(subject: Subject, token: str) -> tuple[str, str]:
    return next((item.kind, item.key) for item in subject.spec.declarations if item.content == token)


@rule("warning", "Add the missing marker, or correct its spelling.")
def unpaired_marker(subject: Subject) -> list[Problem]:
    """An opening marker has no closing one (`<|tel_start|>` without `<|tel_end|>`), or the reverse."""
    spec = subject.spec
    roles = {role.token for role in spec.roles.values()}
    tokens = [token for token in dict.fromkeys(item.content for item in spec.declarations) if token]
    pairs = marker_pairs(tokens)
    paired = {token for pair in pairs for token in pair}
    seen = []
    for place, token in enumerate(tokens):
        if token in roles or token in paired or token == "</s>":
            continue
        partner = opener_of(token)
        if closer := closer_of(token):
            # Any <x> could be closed by </x>, and StarCoder's <issue_start> stands alone by design.
            # So a name counts as an opener only where its style or its neighbours say so.
            if "/" in closer:
                likely = place > 0 and {tokens[place - 1], *tokens[place + 1 : place + 2]} <= paired
            else:
                likely = token.startswith("<|") or any("/" not in b and "|" not in b for _, b in pairs)
            partner = closer if likely else None
        if partner and partner not in tokens:
            seen.append((*_place(subject, token), f"{token!r} has no {partner!r}"))
    return grouped(seen, "markers without a partner")


@rule("warning", "Add the missing tokens, if they were lost in an edit.")
def gap_in_numbered_series(subject: Subject) -> list[Problem]:
    """A series such as `<|unused0|>`, `<|unused1|>`, … skips a number."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for token in subject.spec.declared:
        if match := re.fullmatch(r"(\D+)([0-9]{1,9})(\D*)", token):
            series[f"{match[1]}N{match[3]}"][int(match[2])] = token
    seen = [
        (*_place(subject, min(members.values())), f"{name} lacks {gap}")
        for name, members in series.items()
        # Where the numbers are the ids, other tokens hold those that seem to be missing.
        if any(subject.spec.declared[token]["id"] != number for number, token in members.items())
        for gap in _gaps(set(members))
    ]
    return grouped(seen, "gaps in numbered tokens")


@rule("warning", "Add the missing runs, if they were lost in an edit.")
def gap_in_whitespace_series(subject: Subject) -> list[Problem]:
    """The added runs of spaces, tabs or newlines skip a length."""
    series: dict[str, dict[int, str]] = defaultdict(dict)
    for token in subject.spec.declared:
        if len(set(token)) == 1 and token[0] in "▁ \t\n":
            series[token[0]][len(token)] = token
    seen = [
        (*_place(subject, min(members.values())), f"no run of {gap} × {character!r}")
        for character, members in series.items()
        for gap in _gaps(set(members))
    ]
    return grouped(seen, "gaps in whitespace tokens")
