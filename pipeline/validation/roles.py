"""Rules on the roles of special tokens, such as BOS and EOS, and on the framing that follows from them.

A model learns where a document ends only from the token that is put there, and stops generating only at the token that
its config names. So the first rules look at the framing, the tokens that would go around each document with the user's
settings. The others look for files that disagree on a role, and for roles that have an unsuitable token.

A framing is a list of pieces, such as `<s>`, the text, `</s>`. The text is the piece whose `token` is None. A role
whose `kind` is CHOSEN comes from a key such as `encode.eos_token`, and not from a file.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from pipeline.tokenizer.declarations import Declaration
from pipeline.tokenizer.files import CONFIG, GENERATION, MODEL, ROLES, SPECIAL_MAP, TOKENIZER
from pipeline.tokenizer.roles import CHOSEN, config_ids, ends_a_turn, lookalikes
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import split_template, template
from pipeline.validation.rule import Occurrence, Problem, Subject, one_problem, rule


@rule("error", "Name the token with encode.eos_token, or set encode.eos=false to go without.", needs_vocabulary=True)
def no_document_separator(subject: Subject) -> Iterator[Problem]:
    """No token would mark where one document ends and the next begins."""
    if subject.chat or subject.encode.eos is False:
        return
    pieces = subject.framing.pieces
    if pieces[0].token is None and pieces[-1].token is None:
        message = "There is no EOS token, and no post-processor marks a document's start or end."
        yield Problem(CONFIG, "eos_token", message)


@rule(
    "error",
    "Name the token with encode.bos_token or encode.eos_token, or leave the key at auto.",
    needs_vocabulary=True,
)
def framing_token_missing(subject: Subject) -> Iterator[Problem]:
    """`encode.bos` or `encode.eos` is true, but the tokenizer has no such token."""
    if subject.chat:
        return
    pieces = subject.framing.pieces
    if subject.encode.bos is True and pieces[0].token is None:
        yield Problem(CONFIG, "bos_token", "encode.bos is true, but the tokenizer has no BOS token.")
    if subject.encode.eos is True and pieces[-1].token is None:
        yield Problem(CONFIG, "eos_token", "encode.eos is true, but the tokenizer has no EOS token.")


@rule("warning", "Name the token that ends a document with encode.eos_token.", needs_vocabulary=True)
def no_end_of_document(subject: Subject) -> Iterator[Problem]:
    """A token marks where a document starts, but none marks where it ends. A model would never learn to stop."""
    framing = subject.framing
    marks_start = framing.pieces[0].token is not None
    marks_end = framing.pieces[-1].token is not None
    if subject.encode.eos == "auto" and marks_start and not marks_end:
        message = f"There is no EOS token, so a document A would be framed as {framing.describe()}."
        yield Problem(CONFIG, "eos_token", message)


@rule("error", "Keep the token only once in the post-processor.", needs_vocabulary=True)
def doubled_bos_or_eos(subject: Subject) -> Iterator[Problem]:
    """The post-processor puts the same token twice before a document, or twice after it."""
    parts = split_template(subject.framing.pieces)
    for side in (parts.head, parts.tail):
        distinct_ids = {piece.id for piece in side}
        if len(distinct_ids) < len(side):
            message = f"A token is doubled: a document A would be framed as {subject.framing.describe()}."
            yield Problem(TOKENIZER, "post_processor", message)
            return


@rule("warning", "Give the post-processor in tokenizer.json a separator for pairs.", needs_vocabulary=True)
def pair_without_separator(subject: Subject) -> Iterator[Problem]:
    """`corpus.pair_field` is set, but no token would separate the two texts of a pair."""
    framing = subject.framing
    if any(left.text is not None and right.text is not None for left, right in pairwise(framing.pieces)):
        message = f"No token separates the texts A and B of a pair, which would be framed as {framing.describe()}."
        yield Problem(TOKENIZER, "post_processor", message)


@rule("error", "Use a separate token for unk.")
def unk_is_eos_or_bos(subject: Subject) -> Iterator[Problem]:
    """The unk token is also EOS or BOS, so unknown text would look like the end or the start of a document. This is
    only a note if no text can become unk."""
    spec = subject.spec
    # First the real defect: the model does produce unk for some text, and with the id of EOS or BOS.
    unk_id = subject.token_text.unk_id() if spec.can_encode else None
    for role in ("eos", "bos"):
        if unk_id is not None and unk_id == spec.role_id(role):
            message = f"Any unknown text becomes {spec.roles[role].token!r}, which is also the {role.upper()} token."
            yield Problem(TOKENIZER, "model", message)
            return

    # The configs may still give both roles to one token, as GPT-2's do.
    if spec.can_encode:
        why_harmless = "That is harmless, since the model never produces it for unknown text."
    else:
        why_harmless = "That is harmless with a byte-level vocabulary."
    for role in ("eos", "bos"):
        if _share_a_token(spec, "unk", role):
            unk = spec.roles["unk"]
            message = f"The unk and {role} tokens are both {unk.token!r}. {why_harmless}"
            remedy = "There is nothing to do." if spec.can_encode else "With any other, use a separate token for unk."
            yield Problem(unk.kind, unk.key, message, "info", remedy)
            return


@rule("warning", "Make the model's config agree with the tokenizer, or generation will not stop where documents end.")
def role_id_differs_from_model_config(subject: Subject) -> list[Problem]:
    """config.json or generation_config.json gives BOS, EOS or pad a different token id than the tokenizer does."""
    spec = subject.spec
    occurrences = []
    for kind in (MODEL, GENERATION):
        for role in ("bos", "eos", "pad"):
            if role not in spec.roles or spec.roles[role].kind == CHOSEN:  # a user's choice differs on purpose
                continue
            token = spec.roles[role].token
            tokenizer_id = spec.model_vocab.get(token, spec.declared[token]["id"])
            model_ids = config_ids(spec.files, kind, role)
            if model_ids and tokenizer_id is not None and tokenizer_id not in model_ids:
                shown_ids = model_ids if len(model_ids) > 1 else model_ids[0]
                detail = f"{kind} gives {role} as {shown_ids}, but {token!r} is {tokenizer_id}"
                occurrences.append(Occurrence(kind, f"{role}_token_id", detail))
    return one_problem(occurrences, "The model's config and the tokenizer disagree")


@rule("warning", "Make the files agree. tokenmill follows tokenizer_config.json.")
def roles_differ_between_files(subject: Subject) -> list[Problem]:
    """Two files give the same role, such as EOS, to different tokens."""
    occurrences = []
    for declaration in subject.spec.declarations:
        if not declaration.role or not declaration.content:
            continue
        in_force = subject.spec.roles[declaration.role]
        if in_force.token != declaration.content and in_force.kind != CHOSEN:
            detail = f"{declaration.role} is {declaration.content!r} here and {in_force.token!r} in {in_force.kind}"
            occurrences.append(Occurrence(declaration.kind, declaration.key, detail))
    return one_problem(occurrences, "The files disagree on a role")


@rule("warning", "Make the files agree. tokenmill follows tokenizer.json, but `transformers` follows the config.")
def flags_differ_between_files(subject: Subject) -> list[Problem]:
    """Two files give a token different flags, such as `normalized` or `lstrip`."""
    # The first declaration to state each flag, by the token and the flag.
    first_to_state: dict[tuple[str, str], Declaration] = {}
    occurrences = []
    for declaration in subject.spec.declarations:
        for flag, value in declaration.flags.items():
            first = first_to_state.setdefault((declaration.content, flag), declaration)
            if first.flags[flag] != value:
                detail = f"{flag} of {declaration.content!r} is {value} here and {first.flags[flag]} in {first.kind}"
                occurrences.append(Occurrence(declaration.kind, declaration.key, detail))
    return one_problem(occurrences, "The files disagree on a token's flags")


@rule("warning", 'Set "special" to true for these tokens.')
def role_token_not_special(subject: Subject) -> list[Problem]:
    """A token that has a role, such as EOS, is marked `special: false`. Other tools then turn its string into that
    token wherever a document contains it. tokenmill treats it as special."""
    role_tokens = {role.token for role in subject.spec.roles.values()}
    occurrences = []
    for declaration in subject.spec.declarations:
        if declaration.content in role_tokens and declaration.flags.get("special") is False:
            occurrences.append(Occurrence(declaration.kind, declaration.key, repr(declaration.content)))
    return one_problem(occurrences, "These tokens have a role, but are marked as not special")


@rule("warning", "Make the config and the post-processor agree, or choose with encode.bos and encode.eos.")
def add_token_flag_contradicts_template(subject: Subject) -> list[Problem]:
    """The config's `add_bos_token` or `add_eos_token` contradicts what the post-processor does. Version 4 of
    `transformers` follows the config, and version 5 follows the post-processor."""
    spec = subject.spec
    if not spec.stored:
        return []
    pieces = template(spec.stored)
    occurrences = []
    for role, piece in (("bos", pieces[0]), ("eos", pieces[-1])):
        key = f"add_{role}_token"
        config_adds_it = spec.config.get(key)
        template_adds_it = role in spec.roles and piece.token == spec.roles[role].token
        if config_adds_it is None or config_adds_it == template_adds_it:
            continue
        if config_adds_it:
            detail = f"{key} is true, but the post-processor adds no {role.upper()}"
        else:
            detail = f"{key} is false, but the post-processor adds {role.upper()}"
        occurrences.append(Occurrence(CONFIG, key, detail))
    return one_problem(occurrences, "The config contradicts the post-processor")


@rule("warning", "For pretraining, name the token that ends a document, as in 'encode.eos_token=<|endoftext|>'.")
def eos_is_end_of_turn(subject: Subject) -> Iterator[Problem]:
    """EOS is the token with which a chat model ends its turn, so every document would end like a turn."""
    eos = subject.spec.roles.get("eos")
    if eos and not subject.chat and ends_a_turn(eos.token):
        yield Problem(eos.kind, eos.key, f"The EOS token is {eos.token!r}, which marks the end of a turn in a chat.")


@rule("warning", "Remove the repeats. A repeat gets no id, so later tokens have lower ids than the list suggests.")
def special_token_listed_twice(subject: Subject) -> list[Problem]:
    """A list of special tokens has the same token twice."""
    counts = Counter(
        Occurrence(declaration.kind, declaration.key, repr(declaration.content))
        for declaration in subject.spec.declarations
    )
    repeated = [occurrence for occurrence, count in counts.items() if count > 1]
    return one_problem(repeated, "These tokens are listed twice")


@rule("warning", "Assign the token to its role in tokenizer_config.json, if that is what it is for.")
def role_lookalike_unassigned(subject: Subject) -> list[Problem]:
    """A token is named after a role, as `<|unk|>` is, but does not have that role. The role has no token, or shares its
    token with another role."""
    spec = subject.spec
    role_counts = Counter(role.token for role in spec.roles.values())
    special = [content for content, token in spec.declared.items() if token["special"]]
    without_role = [content for content in special if content not in role_counts]
    # Point the user to the file in which this tokenizer names its roles.
    kind = SPECIAL_MAP if spec.files.data(SPECIAL_MAP) and not spec.config else CONFIG

    occurrences = []
    for role in ROLES:
        if role in spec.files.chosen_roles:
            continue
        current = spec.roles[role].token if role in spec.roles else None
        # A token suits its role if it has no other, or is named after this one.
        if current is not None and (role_counts[current] == 1 or lookalikes(role, [current])):
            continue
        if candidates := lookalikes(role, without_role):
            shown = repr(current) if current else "not set"
            occurrences.append(Occurrence(kind, f"{role}_token", f"{candidates[0]!r} ({role} is {shown})"))
    return one_problem(occurrences, "These tokens are named after a role that they do not have")


@rule("info", "Mask padding by position, not by id, or the model never learns to end a document.")
def pad_is_eos(subject: Subject) -> Iterator[Problem]:
    """Pad and EOS are the same token. A trainer that masks padding by its token id would mask every EOS too."""
    return _report_shared_token(subject.spec, "pad", "eos")


@rule("info", "There is nothing to do, unless your training code tells a start from an end by its id.")
def bos_is_eos(subject: Subject) -> Iterator[Problem]:
    """BOS and EOS are the same token."""
    return _report_shared_token(subject.spec, "bos", "eos")


def _share_a_token(spec: Spec, role: str, other: str) -> bool:
    return role in spec.roles and other in spec.roles and spec.roles[role].token == spec.roles[other].token


def _report_shared_token(spec: Spec, role: str, other: str) -> Iterator[Problem]:
    if _share_a_token(spec, role, other):
        assigned = spec.roles[role]
        yield Problem(assigned.kind, assigned.key, f"The {role} and {other} tokens are both {assigned.token!r}.")
