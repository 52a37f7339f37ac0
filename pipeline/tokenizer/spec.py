"""A tokenizer's files merged into one description that validation and the engines share."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from threading import Event
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from pipeline.arrays import Ints, strings, take
from pipeline.errors import TokenizerError
from pipeline.tokenizer.files import CONFIG, MODEL, ROLES, TOKENIZER, Files, Json
from pipeline.tokenizer.library import Compiled, compile_tokenizer, plain_ids
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.roles import CHOSEN, FLAGS, Declaration, Role, added_tokens, declarations, resolve_roles
from pipeline.tokenizer.schema import drop_mistyped
from pipeline.tokenizer.template import steps
from pipeline.version import FORMAT_VERSION

COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_MERGES_AT_A_TIME = 1 << 14
_KEPT_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_max_length",
    "model_input_names",
    "padding_side",
    "add_bos_token",
    "add_eos_token",
)


class Costly(msgspec.Struct, frozen=True):
    """What planning needs of a tokenizer, and takes seconds to find out."""

    digest: str
    added_ids: dict[str, int]
    probe_ids: list[list[int]]


class Merges:
    def __init__(self, stored: object) -> None:
        self._json = stored if isinstance(stored, msgspec.Raw) else msgspec.json.encode(stored or [])

    def _in_chunks(self) -> Iterator[list[str | tuple[str, str]]]:
        """As objects, all merges of a large vocabulary would take 150 MB."""
        merges = msgspec.json.decode(self._json, type=list[msgspec.Raw])
        for start in range(0, len(merges), _MERGES_AT_A_TIME):
            chunk = b"[%s]" % b",".join(merges[start : start + _MERGES_AT_A_TIME])
            yield msgspec.json.decode(chunk, type=list[str | tuple[str, str]])

    def pairs(self) -> list[tuple[str, ...]]:
        """Old files write a merge as one string, with a space between its halves."""
        return [tuple(merge.split(" ")) if isinstance(merge, str) else merge for merge in chain(*self._in_chunks())]

    @cached_property
    def _summary(self) -> tuple[msgspec.Raw, bool]:
        pieces = []
        hashes = [np.zeros(0, np.int64)]
        for chunk in self._in_chunks():
            spaced = [merge if isinstance(merge, str) else " ".join(merge) for merge in chunk]
            pieces.append(msgspec.json.encode(spaced)[1:-1])
            hashes.append(np.fromiter(map(hash, spaced), np.int64, len(spaced)))
        return msgspec.Raw(b"[%s]" % b",".join(pieces)), not np.diff(np.sort(np.concatenate(hashes))).all()

    @property
    def spaced(self) -> msgspec.Raw:
        """The JSON of the merges in the old form, whichever the file has."""
        return self._summary[0]

    @property
    def has_repeats(self) -> bool:
        return self._summary[1]


@dataclass(frozen=True, eq=False)
class Spec:
    """Nothing here raises for a faulty tokenizer: the rules look at it first, and say what is wrong."""

    files: Files
    mistyped: list[tuple[str, str, str]]
    declarations: list[Declaration]
    declared: dict[str, Json]
    roles: dict[str, Role]

    @classmethod
    def merge(cls, files: Files) -> "Spec":
        files, mistyped = drop_mistyped(files)
        found = declarations(files)
        declared = added_tokens(found)
        roles = resolve_roles(files, found, declared)
        named = [Declaration(r.token, r.kind, r.key, None, {}, named_special=True) for r in roles.values()]
        # A token that loses its role to the user's choice stays special.
        chosen = {role: Role(token, CHOSEN, f"encode.{role}_token") for role, token in files.chosen_roles.items()}
        found += [Declaration(r.token, r.kind, r.key, None, {}, named_special=True) for r in chosen.values()]
        roles = {name: role for name in ROLES if (role := chosen.get(name, roles.get(name)))}
        return cls(files, mistyped, found, added_tokens(found + named), roles)

    def __reduce__(self) -> tuple[Any, tuple[Files]]:
        return Spec.merge, (self.files,)  # leave the compiled tokenizer behind

    @property
    def config(self) -> Json:
        return self.files.data(CONFIG)

    @property
    def stored(self) -> Json:
        """tokenizer.json as it was read."""
        return self.files.data(TOKENIZER)

    @property
    def model(self) -> Json:
        return self.stored.get("model") or {}

    @cached_property
    def model_type(self) -> str:
        """Old files leave the type out."""
        if self.model.get("type"):
            return str(self.model["type"])
        if isinstance(self.model.get("vocab"), list):
            return "Unigram"
        if "merges" in self.model:
            return "BPE"
        return "WordPiece" if "max_input_chars_per_word" in self.model else "WordLevel"

    @cached_property
    def model_vocab(self) -> dict[str, int]:
        vocab = self.model.get("vocab", {})
        return {piece: id for id, (piece, _) in enumerate(vocab)} if isinstance(vocab, list) else vocab

    @cached_property
    def model_size(self) -> int:
        return max(self.model_vocab.values(), default=-1) + 1

    @cached_property
    def merges(self) -> Merges:
        return Merges(self.model.get("merges"))

    @cached_property
    def has_vocabulary(self) -> bool:
        return any(token not in self.declared for token in self.model_vocab)

    def step_types(self, component: str) -> list[str]:
        return [step["type"] for step in steps(self.stored.get(component))]

    @cached_property
    def byte_level(self) -> bool:
        return "ByteLevel" in self.step_types("pre_tokenizer") + self.step_types("normalizer")

    @cached_property
    def added(self) -> dict[str, Json]:
        """The added tokens in force, by content and in order of id.

        Those that only a config declares count if the vocabulary has them, or if they take the
        next free id. The rest are left out, and a rule reports them.
        """
        stored = {token["content"] for token in self.stored.get("added_tokens") or []}
        tokens = {content: token for content, token in self.declared.items() if content in stored}
        free = max([self.model_size, *(token["id"] + 1 for token in tokens.values())])
        for token in sorted(self.declared.values(), key=lambda token: token["id"] or 0):
            content = token["content"]
            if content not in stored and content in self.model_vocab:
                tokens[content] = token | {"id": self.model_vocab[content]}
            elif content not in stored and token["id"] == free:
                tokens[content] = token
                free += 1
        return dict(sorted(tokens.items(), key=lambda item: item[1]["id"]))

    @cached_property
    def effective(self) -> Json:
        """The tokenizer.json that we encode with: nothing in it cuts, pads or is random."""
        return {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": list(self.added.values()),
            **{name: self.stored.get(name) for name in COMPONENTS},
            "model": self.model | {"type": self.model_type} | ({"dropout": None} if "merges" in self.model else {}),
        }

    @cached_property
    def parsed(self) -> Event:
        """Set while another thread finds `loaded`, when only the compiling is left."""
        return Event()

    @cached_property
    def loaded(self) -> Compiled | str:
        """The compiled tokenizer, or the library's reason for refusing it."""
        try:
            return compile_tokenizer(self.effective, self.parsed.set)
        except ValueError as error:
            return str(error)

    @property
    def compiled(self) -> Compiled:
        if isinstance(self.loaded, str):
            raise TokenizerError(f"{self.files.origin} does not load: {self.loaded}", "Run `tokenmill validate`.")
        return self.loaded

    @cached_property
    def vocab(self) -> dict[str, int]:
        """Every token with the id that the library really gave it."""
        return self.model_vocab | self.added_ids

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return self.compiled.added_ids

    @cached_property
    def probe_ids(self) -> list[list[int]]:
        return [plain_ids(self.compiled, text) for text in ALL_PROBES]

    def costly(self) -> Costly:
        return Costly(self.digest, self.added_ids, self.probe_ids)

    def assume(self, known: Costly) -> None:
        vars(self).update(msgspec.structs.asdict(known))

    @cached_property
    def entries(self) -> tuple[Ints, pa.Array]:
        """The ids in order, and their tokens."""
        ids = np.fromiter(self.vocab.values(), np.int64, len(self.vocab))
        order = np.argsort(ids, kind="stable")
        return ids[order], take(strings(list(self.vocab)), order)

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return max(self.vocab.values()) + 1

    def dtype(self, chosen: str = "auto") -> str:
        return chosen if chosen != "auto" else "uint16" if self.size <= 2**16 else "uint32"

    @cached_property
    def special_texts(self) -> frozenset[str]:
        """Known without compiling the tokenizer."""
        return frozenset(content for content, token in self.added.items() if token["special"])

    @cached_property
    def special(self) -> dict[str, int]:
        return {content: self.vocab[content] for content in self.added if content in self.special_texts}

    def role_id(self, role: str) -> int | None:
        return self.vocab.get(self.roles[role].token) if role in self.roles else None

    def declared_size(self) -> tuple[int, str] | None:
        """The `vocab_size` of a config, and the kind of file that gives it."""
        for kind in (MODEL, CONFIG):
            if self.files.data(kind).get("vocab_size"):
                return self.files.data(kind)["vocab_size"], kind
        return None

    @cached_property
    def digest(self) -> str:
        """Names the content that decides ids, however the JSON was laid out. Part of the recipe."""
        model = {key: value for key, value in self.effective["model"].items() if value or key == "unk_id"}
        model.pop("merges", None)
        vocab = model.pop("vocab")
        if isinstance(vocab, dict):
            vocab = sorted(vocab, key=vocab.__getitem__), sorted(vocab.values())
        content = [self.effective | {"model": model}, vocab, self.merges.spaced]
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(content, order="sorted"))

    @property
    def named_tokens(self) -> dict[str, str]:
        """The tokens that have a name for chat templates, such as `eot_token`, besides those of the roles."""
        named = {name: value for name, value in self.config.items() if name.endswith("_token")}
        for key in ("model_specific_special_tokens", "extra_special_tokens"):
            named |= extra if isinstance(extra := self.config.get(key), dict) else {}
        tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
        return {
            name: token
            for name, token in tokens.items()
            if isinstance(token, str) and name.removesuffix("_token") not in ROLES
        }

    def export(self) -> dict[str, bytes]:
        """A folder that `transformers` loads with the same ids and roles.

        The JSON is ours because `Tokenizer.save` writes format 2.0, which `transformers` cannot
        read. The class is the generic one, because model classes rebuild the pre-tokenizer.
        """
        roles = {f"{name}_token": role.token for name, role in self.roles.items() if role.token in self.vocab}
        config = {
            "format_version": FORMAT_VERSION,
            "tokenizer_class": "PreTrainedTokenizerFast",
            **roles,
            **{name: token for name, token in self.named_tokens.items() if token in self.added},
            "additional_special_tokens": [token for token in self.special if token not in roles.values()],
            **{key: self.config[key] for key in _KEPT_SETTINGS if self.config.get(key) is not None},
            "added_tokens_decoder": {
                str(token["id"]): {key: token[key] for key in ("content", *FLAGS)} for token in self.added.values()
            },
        }
        # `transformers` 4 overwrites the pre-tokenizer's own value with this one, which it takes for false if absent.
        if (self.stored.get("pre_tokenizer") or {}).get("add_prefix_space"):
            config["add_prefix_space"] = True
        return {
            TOKENIZER: msgspec.json.encode(self.effective),
            CONFIG: msgspec.json.format(msgspec.json.encode(config)),
            **{path: template.encode() for path, template in self.files.templates.items()},
        }
