"""Append tokens to a pretrained tokenizer, so that every old id stays and the model's weights still fit.

`add_special_tokens` does that for `train.add_tokens`. `extending.py` and `borrowing.py` share the other functions.

The trap is that `tokenizers` ignores the id which a file gives an added token. Unless the model has that token as an
entry, it gets the next id after the model's. Llama 3 has 128,000 entries and then 256 added tokens, so 4,000 further
entries would move all 256. `pin_added_tokens` prevents that by making them entries too.
"""

from collections import Counter
from dataclasses import replace

from pipeline.errors import ConfigError, TokenizerError, some
from pipeline.tokenizer.declarations import FLAGS
from pipeline.tokenizer.files import CONFIG, MODEL, TOKENIZER, File, Json, NewToken
from pipeline.tokenizer.library import try_encode
from pipeline.tokenizer.spec import Spec


def add_special_tokens(spec: Spec, tokens: list[str]) -> Spec:
    """Return the tokenizer with these further special tokens. A faulty one stays as it is, for the rules to report."""
    if not tokens or not spec.is_readable:
        return spec
    if not spec.has_vocabulary:
        _require_new(spec, tokens, spec.declared)
        return _declare_in_config(spec, tokens)
    if spec.load_error:
        return spec
    _require_new(spec, tokens, spec.vocab)

    new_tokens = [new_added_token(spec, token, id) for id, token in enumerate(tokens, spec.size)]
    special = dict.fromkeys(FLAGS, False) | {"special": True}
    added_tokens = [*spec.added.values(), *({"id": new.id, "content": new.token} | special for new in new_tokens)]
    return with_new_tokens(spec, pin_added_tokens(spec.effective | {"added_tokens": added_tokens}), new_tokens)


def new_added_token(old: Spec, token: str, id: int) -> NewToken:
    return NewToken(id, token, pieces=try_encode(old.compiled, token, as_text=True))


def pin_added_tokens(tokenizer: Json) -> Json:
    """Return a tokenizer.json whose added tokens keep their ids, even below an entry or after a gap in the ids."""
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, list):  # the ids of a Unigram model have no gaps, and we never add to its entries
        return tokenizer
    added_ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"] if token["content"] not in vocab}
    ids_by_library = list(range(len(vocab), len(vocab) + len(added_ids)))
    if list(added_ids.values()) == ids_by_library:
        return tokenizer
    vocab = vocab | added_ids
    vocab_in_order = {token: vocab[token] for token in sorted(vocab, key=vocab.__getitem__)}
    return tokenizer | {"model": tokenizer["model"] | {"vocab": vocab_in_order}}


def with_new_tokens(old: Spec, tokenizer: Json, new_tokens: list[NewToken]) -> Spec:
    """Return the spec of `old`'s files with this tokenizer.json, after checking that every id is as intended."""
    by_kind = old.files.by_kind | {TOKENIZER: replace(old.files.by_kind[TOKENIZER], data=tokenizer)}
    files = replace(old.files, by_kind=by_kind, new_tokens=old.files.new_tokens + new_tokens)
    spec = Spec.merge(replace(files, by_kind=with_room_for(by_kind, new_tokens[-1].id + 1)))

    intended_ids = old.vocab | {new.token: new.id for new in new_tokens}
    if moved := [repr(token) for token, id in intended_ids.items() if spec.vocab.get(token) != id]:
        raise TokenizerError(
            f"Appending tokens to {old.files.origin} would change the ids of {some(moved)}.",
            "Run `tokenmill validate` on the tokenizer alone, and correct the ids in its files.",
        )
    return spec


def with_room_for(by_kind: dict[str, File], size: int) -> dict[str, File]:
    """Return the files with a `vocab_size` of at least `size`. The user is going to resize the embedding to match."""
    by_kind = dict(by_kind)
    for kind in (CONFIG, MODEL):
        declared_size = by_kind[kind].data.get("vocab_size") if kind in by_kind else None
        if declared_size and declared_size < size:
            by_kind[kind] = replace(by_kind[kind], data=by_kind[kind].data | {"vocab_size": size})
    return by_kind


def _require_new(spec: Spec, tokens: list[str], existing: Json) -> None:
    if not all(tokens):
        raise ConfigError(
            "train.add_tokens has an empty token.", "Write it like this: 'train.add_tokens=[<|a|>,<|b|>]'"
        )
    if repeated := [repr(token) for token, count in Counter(tokens).items() if count > 1]:
        raise ConfigError(f"train.add_tokens lists {some(repeated)} more than once.", "List each token once.")
    if present := [repr(token) for token in tokens if token in existing]:
        raise ConfigError(
            f"train.add_tokens names a token that exists already in {spec.files.origin}: {some(present)}.",
            "Leave it out, or choose another name.",
        )


def _declare_in_config(skeleton: Spec, tokens: list[str]) -> Spec:
    """Name the tokens in a skeleton's config, so that they get their ids together with its own."""
    config = skeleton.files.by_kind.get(CONFIG, File(CONFIG, {}))
    listed = config.data.get("additional_special_tokens") or []
    config = replace(config, data=config.data | {"additional_special_tokens": [*listed, *tokens]})
    return Spec.merge(replace(skeleton.files, by_kind=skeleton.files.by_kind | {CONFIG: config}))
