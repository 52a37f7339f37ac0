"""The spec: a tokenizer's files merged into one description, which the rules and the engines share.

`Spec.merge` drops mistyped fields, collects the declarations of added tokens, and assigns the roles. It never raises
for a faulty tokenizer, because the rules must be able to look at one and say all that is wrong with it.

Everything else is computed on first use and then kept, since compiling a large tokenizer takes seconds. The properties
come in three layers, from what the files claim to what really happens:

    layer                    tokenizer.json   tokens
    what the files say       `stored`         `declared`, `model_vocab`
    what we give a library   `effective`      `added`
    what the library made    `compiled`       `vocab`, `special`

The layers can differ. For example, a file may declare the id 50300 for a token that `tokenizers` gives the id 50257,
because it closes gaps without a word. The rules find such faults by comparing the layers.
"""

from dataclasses import dataclass
from functools import cached_property
from threading import Event
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from pipeline.arrays import Ints, strings, take
from pipeline.errors import TokenizerError
from pipeline.tokenizer.declarations import Declaration, find_declarations, merge_declarations
from pipeline.tokenizer.files import CONFIG, MODEL, ROLES, TOKENIZER, Files, Json
from pipeline.tokenizer.library import Compiled, compile_tokenizer, try_encode
from pipeline.tokenizer.merges import Merges
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.roles import CHOSEN, Role, resolve_roles
from pipeline.tokenizer.schema import MistypedField, drop_mistyped
from pipeline.tokenizer.template import steps

# The fields of tokenizer.json that hold steps.
COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")


class SlowProperties(msgspec.Struct, frozen=True):
    """The properties of a spec that planning needs, and that take seconds to compute.

    An output stores them, so that a refresh can be planned without compiling the tokenizer.
    """

    digest: str
    added_ids: dict[str, int]
    probe_ids: list[list[int]]


class DeclaredSize(NamedTuple):
    """A `vocab_size`, and the kind of file that gives it."""

    size: int
    kind: str


class Entries(NamedTuple):
    """The whole vocabulary as two columns, in order of id."""

    ids: Ints
    tokens: pa.Array


@dataclass(frozen=True, eq=False)
class Spec:
    """One tokenizer. Build it with `Spec.merge`. Specs compare by identity, so a cache can use one as its key."""

    files: Files  # without the mistyped fields
    mistyped: list[MistypedField]
    declarations: list[Declaration]  # every mention of an added token, in any file
    declared: dict[str, Json]  # those mentions merged into one entry for each token, by its string
    roles: dict[str, Role]  # by name, such as "eos"

    @classmethod
    def merge(cls, files: Files) -> "Spec":
        """Build the spec of these files."""
        files, mistyped = drop_mistyped(files)
        declarations = find_declarations(files)
        roles_in_files = resolve_roles(files, declarations, merge_declarations(declarations))
        chosen_roles = {name: Role(token, CHOSEN, f"encode.{name}_token") for name, token in files.chosen_roles.items()}

        # The user's choices count as declarations, so that the rules check them as they check those of a file.
        declarations += _declarations_of(chosen_roles)
        # A token with a role is special, even if the user gives that role to another. The roles were not known in the
        # first merge, so there is a second one.
        declared = merge_declarations(declarations + _declarations_of(roles_in_files))

        roles = roles_in_files | chosen_roles
        roles_in_order = {name: roles[name] for name in ROLES if name in roles}
        return cls(files, mistyped, declarations, declared, roles_in_order)

    def __reduce__(self) -> tuple[Any, tuple[Files]]:
        """Pickle only the files, and leave the compiled tokenizer and the other cached properties behind."""
        return Spec.merge, (self.files,)

    # What the files say

    @property
    def is_readable(self) -> bool:
        """Whether every file could be parsed, and every field has the right type."""
        return not self.mistyped and not any(file.problem for file in self.files.by_kind.values())

    @property
    def config(self) -> Json:
        """The content of tokenizer_config.json, or nothing if there is none."""
        return self.files.data(CONFIG)

    @property
    def stored(self) -> Json:
        """The content of tokenizer.json as it was read, or nothing if there is none."""
        return self.files.data(TOKENIZER)

    @property
    def model(self) -> Json:
        """The `model` of tokenizer.json: the algorithm that turns a word into tokens, and its vocabulary."""
        return self.stored.get("model") or {}

    @cached_property
    def model_type(self) -> str:
        """The model's algorithm, such as "BPE". Old files leave it out, and then the model's fields show it."""
        if self.model.get("type"):
            return str(self.model["type"])
        if isinstance(self.model.get("vocab"), list):
            return "Unigram"
        if "merges" in self.model:
            return "BPE"
        return "WordPiece" if "max_input_chars_per_word" in self.model else "WordLevel"

    @cached_property
    def model_vocab(self) -> dict[str, int]:
        """The id of each entry of the model. An added token may or may not be among them."""
        vocab = self.model.get("vocab", {})
        if isinstance(vocab, list):  # a Unigram model lists its entries in order of id
            return {token: id for id, (token, _score) in enumerate(vocab)}
        ids: dict[str, int] = vocab
        return ids

    @cached_property
    def model_size(self) -> int:
        """One more than the largest id of the model."""
        return max(self.model_vocab.values(), default=-1) + 1

    @cached_property
    def merges(self) -> Merges:
        return Merges(self.model.get("merges"))

    @cached_property
    def has_vocabulary(self) -> bool:
        """Whether the model has any entry besides the added tokens. A spec without one is a skeleton."""
        return any(token not in self.declared for token in self.model_vocab)

    @property
    def has_subword_affixes(self) -> bool:
        """Whether the model marks where in a word an entry stands, as in BERT's "##ing" or CLIP's "ing</w>"."""
        return bool(self.model.get("continuing_subword_prefix") or self.model.get("end_of_word_suffix"))

    def steps(self, component: str) -> list[Json]:
        """Return the steps of one of the COMPONENTS, in order."""
        return list(steps(self.stored.get(component)))

    def step_types(self, component: str) -> list[str]:
        """Return the type of each step of one of the COMPONENTS, such as ["Split", "ByteLevel"]."""
        return [step["type"] for step in self.steps(component)]

    @cached_property
    def byte_level(self) -> bool:
        """Whether the model works on the bytes of a text, and not on its characters. See `byte_alphabet.py`."""
        return "ByteLevel" in self.step_types("pre_tokenizer") + self.step_types("normalizer")

    def declared_size(self) -> DeclaredSize | None:
        """Return the `vocab_size` of the language model's config or, failing that, of the tokenizer's."""
        for kind in (MODEL, CONFIG):
            if size := self.files.data(kind).get("vocab_size"):
                return DeclaredSize(size, kind)
        return None

    @property
    def named_tokens(self) -> dict[str, str]:
        """The tokens that the config names besides the roles, by a name such as `eot_token`. Chat templates use it."""
        candidates = {name: value for name, value in self.config.items() if name.endswith("_token")}
        for key in ("model_specific_special_tokens", "extra_special_tokens"):
            if isinstance(self.config.get(key), dict):
                candidates |= self.config[key]
        tokens = {}
        for name, value in candidates.items():
            token = value.get("content") if isinstance(value, dict) else value
            # A setting such as `add_bos_token` also ends in "_token", but its value is not a string.
            if isinstance(token, str) and name.removesuffix("_token") not in ROLES:
                tokens[name] = token
        return tokens

    # What we give a library

    @cached_property
    def added(self) -> dict[str, Json]:
        """The added tokens that we encode with, by their string and in order of id.

        All those of tokenizer.json count. One that only a config declares counts if the model has it as an entry, or
        if it is declared with the next free id. The rest are left out, and a rule reports them.
        """
        in_tokenizer_json = {token["content"] for token in self.stored.get("added_tokens") or []}
        tokens = {content: token for content, token in self.declared.items() if content in in_tokenizer_json}
        next_free_id = max([self.model_size, *(token["id"] + 1 for token in tokens.values())])
        for token in sorted(self.declared.values(), key=lambda token: token["id"] or 0):
            content = token["content"]
            if content in in_tokenizer_json:
                continue
            if content in self.model_vocab:
                tokens[content] = token | {"id": self.model_vocab[content]}
            elif token["id"] == next_free_id:
                tokens[content] = token
                next_free_id += 1
        return in_order_of_id(tokens)

    @cached_property
    def special_texts(self) -> frozenset[str]:
        """The strings of the special tokens. Unlike `special`, this does not need the tokenizer to be compiled."""
        return frozenset(content for content, token in self.added.items() if token["special"])

    def matched_tokens(self, special_tokens: str) -> dict[str, Json]:
        """Return the added tokens that their string in a document becomes, for a value of `encode.special_tokens`."""
        if special_tokens == "match":
            return self.added
        return {content: token for content, token in self.added.items() if not token["special"]}

    @cached_property
    def effective(self) -> Json:
        """The tokenizer.json that we encode with. Truncation, padding and dropout are switched off in it."""
        model = self.model | {"type": self.model_type}
        if "merges" in model:
            model["dropout"] = None
        return {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": list(self.added.values()),
            **{name: self.stored.get(name) for name in COMPONENTS},
            "model": model,
        }

    @cached_property
    def digest(self) -> str:
        """A hash of `effective` that does not depend on how the JSON was laid out. It is part of the recipe."""
        # An option that is off is hashed like an absent one. An `unk_id` of 0 is an id, though.
        options = {key: value for key, value in self.effective["model"].items() if value or key == "unk_id"}
        options.pop("merges", None)
        vocab = options.pop("vocab")
        if isinstance(vocab, dict):
            tokens_in_order = sorted(vocab, key=vocab.__getitem__)
            vocab = (tokens_in_order, sorted(vocab.values()))
        content = [self.effective | {"model": options}, vocab, self.merges.canonical_json]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(content, order="sorted"))

    # What the library made of it

    @cached_property
    def loaded(self) -> Compiled | str:
        """The compiled tokenizer, or the library's reason for refusing it. A refusal is cached too."""
        try:
            return compile_tokenizer(self.effective, self.parsed_event.set)
        except ValueError as error:
            return str(error)

    @cached_property
    def parsed_event(self) -> Event:
        """An event that is set once `loaded` has parsed the JSON. Another thread can work while it then compiles."""
        return Event()

    @property
    def load_error(self) -> str | None:
        """The library's reason for refusing the tokenizer, or None if it loads."""
        return self.loaded if isinstance(self.loaded, str) else None

    @property
    def can_encode(self) -> bool:
        """Whether the tokenizer has a vocabulary, and the library loads it."""
        return self.has_vocabulary and self.load_error is None

    @property
    def compiled(self) -> Compiled:
        """The compiled tokenizer. This and the properties below raise TokenizerError if the library refuses it."""
        if isinstance(self.loaded, str):
            raise TokenizerError(
                f"The tokenizer {self.files.origin} does not load: {self.loaded}",
                "Run `tokenmill validate` to see what is wrong with it.",
            )
        return self.loaded

    @cached_property
    def added_ids(self) -> dict[str, int]:
        """The id that the library really gave each added token."""
        return self.compiled.added_ids

    @cached_property
    def vocab(self) -> dict[str, int]:
        """The real id of every token: the model's entries, and the added tokens."""
        return self.model_vocab | self.added_ids

    @cached_property
    def special(self) -> dict[str, int]:
        """The real id of each special token."""
        return {content: self.vocab[content] for content in self.added if content in self.special_texts}

    def role_id(self, role: str) -> int | None:
        """Return the id of a role's token, or None if the role has no token or the vocabulary lacks it."""
        return self.vocab.get(self.roles[role].token) if role in self.roles else None

    @cached_property
    def entries(self) -> Entries:
        ids = np.fromiter(self.vocab.values(), np.int64, len(self.vocab))
        order = np.argsort(ids, kind="stable")
        return Entries(ids[order], take(strings(list(self.vocab)), order))

    @cached_property
    def size(self) -> int:
        """One more than the largest id, which is the number of rows that an embedding needs."""
        return max(self.vocab.values()) + 1

    def dtype(self, chosen: str = "auto") -> str:
        """Return the type in which ids are stored: `chosen`, or for "auto" the smallest that holds every id."""
        if chosen != "auto":
            return chosen
        return "uint16" if self.size <= 2**16 else "uint32"

    @cached_property
    def probe_ids(self) -> list[list[int]]:
        """The ids of each probe. They are part of the recipe."""
        return [try_encode(self.compiled, text) for text in ALL_PROBES]

    def slow_properties(self) -> SlowProperties:
        """Return the slow properties, so that a later run can pass them to `restore`."""
        return SlowProperties(self.digest, self.added_ids, self.probe_ids)

    def restore(self, known: SlowProperties) -> None:
        """Take the slow properties from an earlier run on the same files, instead of computing them."""
        # `cached_property` looks in the instance's dictionary first, and the fields are named after the properties.
        vars(self).update(msgspec.structs.asdict(known))


def in_order_of_id(tokens: dict[str, Json]) -> dict[str, Json]:
    """Return added tokens, which are keyed by their string, sorted by id."""
    return {content: tokens[content] for content in sorted(tokens, key=lambda content: tokens[content]["id"])}


def _declarations_of(roles: dict[str, Role]) -> list[Declaration]:
    """Return a declaration for each role's token that names it as a config would, and so makes it special."""
    return [Declaration(role.token, role.kind, role.key, id=None, flags={}) for role in roles.values()]
