"""Rules on the roles of special tokens, and on the framing that follows from them."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from pipeline.rules.rule import Problem, Subject, grouped, rule
from pipeline.tokenizer.files import CONFIG, GENERATION, MODEL, ROLES, SPECIAL_MAP, TOKENIZER
from pipeline.tokenizer.roles import CHOSEN, config_ids, ends_a_turn, lookalikes
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.template import template


def _shared(spec: Spec, role: str, other: str) -> Iterator[Problem]:
    if role in spec.roles and other in spec.roles and spec.roles[role].token == spec.roles[other].token:
        first = spec.roles[role]
        yield Problem(first.kind, first.key, f"{role} and {other} are both {first.token!r}")


@rule("error", "Name the token with encode.eos_token, or set encode.eos=false to go without.", needs_vocabulary=True)
def no_document_separator(subject: Subject) -> Iterator[Problem]:
    """Nothing would mark where one document ends and the next begins."""
    pieces = subject.framing.pieces
    if not subject.chat and subject.encode.eos is not False and pieces[0].token is None and pieces[-1].token is None:
        yield Problem(CONFIG, "eos_token", "there is no EOS token, and no template marks a document's start or end")


@rule(
    "error",
    "Name the token with encode.bos_token or encode.eos_token, or leave the key at auto.",
    needs_vocabulary=True,
)
def framing_token_missing(subject: Subject) -> Iterator[Problem]:
    """`encode.bos` or `encode.eos` is true, and the tokenizer has no such token."""
    encode = subject.encode
    pieces = subject.framing.pieces
    for role, wanted, piece in (("bos", encode.bos, pieces[0]), ("eos", encode.eos, pieces[-1])):
        if not subject.chat and wanted is True and piece.token is None:
            yield Problem(CONFIG, f"{role}_token", f"encode.{role} is true, and there is no {role.upper()} token")


@rule("warning", "Name the token that ends a document with encode.eos_token.", needs_vocabulary=True)
def no_end_of_document(subject: Subject) -> Iterator[Problem]:
    """A token marks where a document starts and none where it ends, so a model never learns to stop."""
    pieces = subject.framing.pieces
    if subject.encode.eos == "auto" and pieces[0].token is not None and pieces[-1].token is None:
        yield Problem(
            CONFIG, "eos_token", f"there is no EOS token: documents would be framed as {subject.framing.describe()}"
        )


@rule("error", "Keep the token once in the post-processor.", needs_vocabulary=True)
def doubled_bos_or_eos(subject: Subject) -> Iterator[Problem]:
    """The template puts the same token twice before, or twice after, a document."""
    pieces = subject.framing.pieces
    texts = [place for place, piece in enumerate(pieces) if piece.text is not None] or [0]
    for side in (pieces[: texts[0]], pieces[texts[-1] + 1 :]):
        if len({piece.id for piece in side}) < len(side):
            yield Problem(TOKENIZER, "post_processor", f"documents would be framed as {subject.framing.describe()}")
            return


@rule("warning", "Add a pair template with a separator to tokenizer.json.", needs_vocabulary=True)
def pair_without_separator(subject: Subject) -> Iterator[Problem]:
    """`corpus.pair_field` is set, and no token stands between the two texts."""
    pieces = subject.framing.pieces
    if any(a.text is not None and b.text is not None for a, b in pairwise(pieces)):
        yield Problem(TOKENIZER, "post_processor", f"pairs would be framed as {subject.framing.describe()}")


@rule("error", "Give unk a token of its own.")
def unk_is_eos_or_bos(subject: Subject) -> Iterator[Problem]:
    """Unknown text would read as a document boundary. Only a note where unk cannot occur."""
    spec = subject.spec
    loads = spec.has_vocabulary and not isinstance(spec.loaded, str)
    produced = subject.token_text.unk_id() if loads else None
    for role in ("eos", "bos"):
        if produced is not None and produced == spec.role_id(role):
            yield Problem(TOKENIZER, "model", f"unknown text becomes {spec.roles[role].token!r}, which is {role}")
            return
    for problem in [*_shared(spec, "unk", "eos"), *_shared(spec, "unk", "bos")][:1]:
        note = "the model never produces it" if loads else "harmless with a byte-level vocabulary"
        yield Problem(problem.kind, problem.key, f"{problem.message}; {note}", "info")


@rule("warning", "Make the model's config agree with the tokenizer, or generation will not stop where documents end.")
def role_id_differs_from_model_config(subject: Subject) -> list[Problem]:
    """A BOS, EOS or pad id in config.json or generation_config.json is not the tokenizer's."""
    spec = subject.spec
    seen = []
    for kind in (MODEL, GENERATION):
        for role in ("bos", "eos", "pad"):
            if role in spec.roles and spec.roles[role].kind != CHOSEN:
                token = spec.roles[role].token
                ids = config_ids(spec.files, kind, role)
                real = spec.model_vocab.get(token, spec.declared[token]["id"])
                if ids and real is not None and real not in ids:
                    given = ids if len(ids) > 1 else ids[0]
                    seen.append((kind, f"{role}_token_id", f"{kind} has {role} {given}, and {token!r} is {real}"))
    return grouped(seen, "ids differ")


@rule("warning", "Make the files agree. tokenmill follows tokenizer_config.json.")
def roles_differ_between_files(subject: Subject) -> list[Problem]:
    """Two files give one role to different tokens."""
    spec = subject.spec
    seen = [
        (item.kind, item.key, f"{item.role} is {item.content!r} here and {chosen.token!r} in {chosen.kind}")
        for item in spec.declarations
        if item.role
        and item.content
        and (chosen := spec.roles[item.role]).token != item.content
        and chosen.kind != CHOSEN
    ]
    return grouped(seen, "roles differ")


@rule("warning", "Make the files agree. tokenmill follows tokenizer.json; `transformers` follows the config.")
def flags_differ_between_files(subject: Subject) -> list[Problem]:
    """Two files give a token different flags, such as `normalized` or `lstrip`."""
    first: dict[tuple[str, str], tuple[bool, str]] = {}
    seen = []
    for item in subject.spec.declarations:
        for flag, value in item.flags.items():
            earlier, kind = first.setdefault((item.content, flag), (value, item.kind))
            if earlier != value:
                seen.append((item.kind, item.key, f"{flag} of {item.content!r} is {value} here, {earlier} in {kind}"))
    return grouped(seen, "flags differ")


@rule("warning", 'Set "special": true on it.')
def role_token_not_special(subject: Subject) -> list[Problem]:
    """A role's token has `special: false`, so other tools turn its string in any document into the
    token. tokenmill treats it as special."""
    roles = {role.token for role in subject.spec.roles.values()}
    seen = [
        (item.kind, item.key, repr(item.content))
        for item in subject.spec.declarations
        if item.content in roles and item.flags.get("special") is False
    ]
    return grouped(seen, "role tokens with special: false")


@rule("warning", "Make them agree, or choose with encode.bos and encode.eos.")
def add_token_flag_contradicts_template(subject: Subject) -> list[Problem]:
    """`add_bos_token` or `add_eos_token` says one thing and the template another. `transformers` 4
    follows the flag, and 5 the template."""
    spec = subject.spec
    seen = []
    pieces = template(spec.stored)
    for role, piece in (("bos", pieces[0]), ("eos", pieces[-1])):
        flag = spec.config.get(f"add_{role}_token")
        adds = role in spec.roles and piece.token == spec.roles[role].token
        if spec.stored and flag is not None and flag != adds:
            does = "adds" if adds else "adds no"
            detail = f"add_{role}_token is {str(flag).lower()}, and the template {does} {role.upper()}"
            seen.append((CONFIG, f"add_{role}_token", detail))
    return grouped(seen, "the config contradicts the template")


@rule("warning", "For pretraining, name the token that ends a document, as in 'encode.eos_token=<|endoftext|>'.")
def eos_is_end_of_turn(subject: Subject) -> Iterator[Problem]:
    """EOS is a chat model's end-of-turn token, so every document would end like a turn."""
    eos = subject.spec.roles.get("eos")
    if eos and not subject.chat and ends_a_turn(eos.token):
        yield Problem(eos.kind, eos.key, f"EOS is the chat end-of-turn token {eos.token!r}")


@rule("warning", "Remove the repeats. Ids count distinct tokens, so later ones are lower than their place suggests.")
def special_token_listed_twice(subject: Subject) -> list[Problem]:
    """A list of special tokens holds the same one twice."""
    listed = Counter((item.kind, item.key, item.content) for item in subject.spec.declarations)
    return grouped([(kind, key, repr(token)) for (kind, key, token), n in listed.items() if n > 1], "listed twice")


@rule("warning", "Assign the token to its role in tokenizer_config.json, if that is what it is for.")
def role_lookalike_unassigned(subject: Subject) -> list[Problem]:
    """A token is named like a role's, such as `<|unk|>`, while that role is empty or shares a token."""
    spec = subject.spec
    seen = []
    holders = Counter(role.token for role in spec.roles.values())
    idle = [text for text, token in spec.declared.items() if token["special"] and text not in holders]
    for role in ROLES:
        held = spec.roles[role].token if role in spec.roles else None
        if role in spec.files.chosen_roles:
            continue
        if held is None or (holders[held] > 1 and not lookalikes(role, [held])):
            kind = CONFIG if spec.config or not spec.files.data(SPECIAL_MAP) else SPECIAL_MAP
            for token in lookalikes(role, idle)[:1]:
                seen.append((kind, f"{role}_token", f"{token!r} ({role} is {repr(held) if held else 'not set'})"))
    return grouped(seen, "tokens that look like a role's and do not have it")


@rule("info", "Mask padding by position, not by id, or the model never learns to end a document.")
def pad_is_eos(subject: Subject) -> Iterator[Problem]:
    """Pad and EOS are one token."""
    return _shared(subject.spec, "pad", "eos")


@rule("info", "Nothing to do, unless your training code tells a start from an end by id.")
def bos_is_eos(subject: Subject) -> Iterator[Problem]:
    """BOS and EOS are one token."""
    return _shared(subject.spec, "bos", "eos")
