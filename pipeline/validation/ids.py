"""Rules on which token has which id.

A model sees only ids, so each token must have one id, each id one token, and every file must agree on them. The
libraries do not check that: `tokenizers` renumbers added tokens to close gaps, and `transformers` appends a token that
it cannot find. So most of these rules compare what the files declare with the ids that the loaded tokenizer really has.
Where it cannot be loaded, or has no vocabulary yet, some compare the files with each other instead.
"""

from collections import defaultdict
from collections.abc import Iterator

from pipeline.errors import plural, some
from pipeline.tokenizer.engines.reference import specials_built_by_merges
from pipeline.tokenizer.files import TOKENIZER
from pipeline.tokenizer.roles import model_unk
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import template
from pipeline.validation.rule import Occurrence, Problem, Subject, one_problem, quoted, rule

# How a token starts if a script has saved `str(token)`, where it should have saved the token's content.
_PRINTED_OBJECT_PREFIXES = ("AddedToken(", "{'content'", '{"content"')


@rule("error", "Write the token's real string, or null if there is no such token.")
def malformed_special_token(subject: Subject) -> list[Problem]:
    """A special token is an empty string, or is the printed form of a Python object, such as `AddedToken(...)`."""
    occurrences = []
    for declaration in subject.spec.declarations:
        if not declaration.content or declaration.content.startswith(_PRINTED_OBJECT_PREFIXES):
            detail = f"{declaration.key} is {declaration.content[:40]!r}"
            occurrences.append(Occurrence(declaration.kind, declaration.key, detail))
    return one_problem(occurrences, "Some tokens are empty or malformed")


@rule(
    "error",
    "Correct the token's spelling in the config, or append it to the vocabulary with 'train.add_tokens=[TOKEN,...]'.",
    needs_vocabulary=True,
)
def special_token_not_in_vocabulary(subject: Subject) -> list[Problem]:
    """A config names a token that the vocabulary lacks. `transformers` would silently append it, with a token id that
    the model has never seen. The token is accepted if the config declares it with the next free token id."""
    spec = subject.spec
    occurrences = []
    for declaration in spec.declarations:
        if declaration.content and declaration.content not in spec.vocab:
            detail = repr(declaration.content)
            if declaration.id is not None:
                detail += f" (declared as id {declaration.id})"
            occurrences.append(Occurrence(declaration.kind, declaration.key, detail))
    return one_problem(occurrences, f"These tokens are not among the {len(spec.vocab):,} entries of the vocabulary")


@rule("error", "Name a token of the vocabulary as the model's unk token.", needs_vocabulary=True)
def unk_token_missing(subject: Subject) -> Iterator[Problem]:
    """The model needs an unk token for text that its vocabulary does not cover, and has none."""
    spec = subject.spec
    unk = model_unk(spec.stored)
    if unk in spec.model_vocab or not subject.token_text.missing_bytes():
        return
    if not unk and spec.model_type == "BPE":  # such a model drops the text instead, which bytes-dropped reports
        return
    yield Problem(TOKENIZER, "model", f"The {spec.model_type} model's unk token, {unk!r}, is not in its vocabulary.")


@rule("error", "Make the ids agree in every file. Added tokens must follow the vocabulary without a gap.")
def declared_id_mismatch(subject: Subject) -> list[Problem]:
    """A file declares a token id for a token, but the token really gets a different one. The `tokenizers` library
    renumbers such tokens without a warning."""
    spec = subject.spec
    if spec.can_encode:
        real_ids = spec.vocab
        verb = "loads as"
    else:
        real_ids = {content: token["id"] for content, token in spec.declared.items()}
        verb = "is also declared as"
    occurrences = []
    for declaration in spec.declarations:
        if declaration.id is None or declaration.content not in real_ids:
            continue
        real_id = real_ids[declaration.content]
        if real_id != declaration.id:
            detail = f"{declaration.content!r} is declared as {declaration.id} and {verb} {real_id}"
            occurrences.append(Occurrence(declaration.kind, declaration.key, detail))
    return one_problem(occurrences, "Some tokens do not get their declared ids")


@rule("error", "Give each token a different id. If none is free, train again with the special tokens reserved.")
def duplicate_id(subject: Subject) -> list[Problem]:
    """Two tokens have the same token id, so a model cannot tell them apart."""
    spec = subject.spec
    ids = _ids_in_files(spec)
    if len(set(ids.values())) == len(ids):  # the usual case, and much faster than the grouping below
        return []
    tokens_by_id = defaultdict(list)
    for token, id in ids.items():
        tokens_by_id[id].append(token)
    # Point the user to the first file that declares ids.
    kind = next((declaration.kind for declaration in spec.declarations if declaration.id is not None), TOKENIZER)
    occurrences = []
    for id, tokens in tokens_by_id.items():
        if len(tokens) > 1:
            occurrences.append(Occurrence(kind, "ids", f"{id} is {' and '.join(map(repr, tokens))}"))
    return one_problem(occurrences, "Some ids belong to more than one token")


@rule("warning", "Size the embedding by the largest id, not by the number of tokens.", needs_vocabulary=True)
def holes_in_ids(subject: Subject) -> Iterator[Problem]:
    """Some token ids below the largest one belong to no token, so an embedding with `len(tokenizer)` entries would be
    too small."""
    spec = subject.spec
    used_ids = set(spec.vocab.values())
    if hole_count := spec.size - len(used_ids):
        holes = some(id for id in range(spec.size) if id not in used_ids)
        yield Problem(
            TOKENIZER, "model.vocab", f"The vocabulary has {plural(hole_count, 'id')} with no token: {holes}."
        )


@rule("error", "Correct post_processor.special_tokens in tokenizer.json.", waivable=False)
def template_token_mismatch(subject: Subject) -> list[Problem]:
    """The post-processor inserts a token with the wrong token id, or a token that it does not define."""
    spec = subject.spec
    if spec.can_encode:
        real_ids = spec.vocab
    else:
        real_ids = {content: token["id"] for content, token in spec.declared.items()} | spec.model_vocab
    details = []
    for piece in template(spec.stored) + template(spec.stored, pair=True):
        if piece.token is None:
            continue
        if piece.id is None:
            details.append(f"{piece.token!r} is used but not defined")
        elif piece.id != real_ids.get(piece.token):
            real_id = real_ids.get(piece.token, "undefined")
            details.append(f"{piece.token!r} is inserted as {piece.id}, but its id is {real_id}")
    occurrences = [Occurrence(TOKENIZER, "post_processor", detail) for detail in details]
    return one_problem(occurrences, "The post-processor does not match the vocabulary")


@rule("error", "Raise vocab_size, and resize the model's embedding to match.")
def id_beyond_vocab_size(subject: Subject) -> Iterator[Problem]:
    """A token id is too large for an embedding with the config's `vocab_size`. This is only a note if that token can
    never occur in a document."""
    spec = subject.spec
    declared_size = spec.declared_size()
    if declared_size is None:
        return
    if subject.awaits_vocabulary and subject.vocab_size:  # train.vocab_size will replace the config's value
        return
    ids = _ids_in_files(spec)
    too_large = [token for token, id in ids.items() if id >= declared_size.size]
    if not too_large:
        return
    message = (
        f"vocab_size is {declared_size.size}, but ids reach {max(ids.values())}. "
        f"These tokens do not fit: {quoted(too_large)}."
    )
    if set(too_large) <= _tokens_never_in_output(subject):
        yield Problem(declared_size.kind, "vocab_size", f"{message} Plain text never becomes one of them.", "info")
    else:
        yield Problem(declared_size.kind, "vocab_size", message)


@rule("error", "Use output.dtype=auto.", needs_vocabulary=True, waivable=False)
def id_beyond_dtype(subject: Subject) -> Iterator[Problem]:
    """The largest token id does not fit into `output.dtype`, and would wrap around."""
    if subject.dtype == "uint16" and subject.spec.dtype() != "uint16":
        message = f"The ids reach {subject.spec.size - 1}, but output.dtype is uint16, which ends at 65535."
        yield Problem(TOKENIZER, "model.vocab", message)


@rule("error", "Use a token that does not occur in text, such as <|pad|>.")
def special_token_is_ordinary_text(subject: Subject) -> list[Problem]:
    """A special token is also ordinary text, such as `!`, so its token id has two meanings."""
    spec = subject.spec
    built_by_merges = specials_built_by_merges(spec) if spec.can_encode else set()
    occurrences = []
    for declaration in spec.declarations:
        content = declaration.content
        if not content or not spec.declared[content]["special"]:
            continue
        if content in built_by_merges or _looks_like_ordinary_text(content):
            occurrences.append(Occurrence(declaration.kind, declaration.key, repr(content)))
    return one_problem(occurrences, "These special tokens also occur in ordinary text")


def _ids_in_files(spec: Spec) -> dict[str, int]:
    """Return the id that the files give each token. One that a config names without an id has the model's."""
    declared_ids = {content: token["id"] for content, token in spec.declared.items() if token["id"] is not None}
    return spec.model_vocab | declared_ids


def _tokens_never_in_output(subject: Subject) -> set[str]:
    """Return the tokens that no row can contain: special ones that neither the text nor the framing can produce."""
    spec = subject.spec
    if not spec.can_encode or subject.chat or subject.encode.special_tokens != "text":
        return set()
    special = {content for content, token in spec.declared.items() if token["special"]}
    inserted = {piece.token for piece in subject.framing.pieces}
    return special - inserted - {model_unk(spec.stored)}


def _looks_like_ordinary_text(token: str) -> bool:
    is_ascii_character = len(token) == 1 and token.isascii() and token.isprintable()
    is_lower_case_word = token.isalpha() and token.islower()
    return is_ascii_character or is_lower_case_word
