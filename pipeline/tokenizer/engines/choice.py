"""Choose the engines for a tokenizer, and load them.

`choose_engines` takes these steps:

1. Load a fast engine, if the tokenizer belongs to a family that one is tested on.
2. Load the reference, and put a router in front of the two.
3. Encode the parity probes through the router and with the reference alone. If the ids differ, drop the fast engine.

The choice changes only the speed, never the ids. So a tokenizer that no fast engine takes is not an error, unless the
user insists with `encode.engine=gigatoken`. The reason for the choice is logged and stored in the output's manifest.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from pipeline.arrays import strings
from pipeline.config import EncodeConfig
from pipeline.errors import ConfigError
from pipeline.memory import release_memory
from pipeline.tokenizer.engines.cuts import Cuts, find_cuts
from pipeline.tokenizer.engines.families import gigatoken_obstacle, has_bert_normalizer, split_of
from pipeline.tokenizer.engines.giga import GigatokenEngine
from pipeline.tokenizer.engines.reference import Engine, TokenizersEngine
from pipeline.tokenizer.engines.routing import FastEngine, Router
from pipeline.tokenizer.engines.wordpiece import TableEngine
from pipeline.tokenizer.library import compile_tokenizer, try_encode
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

# The name of the reference engine, as manifests and receipts record it.
REFERENCE = TokenizersEngine.name
# About this many entries of the vocabulary are used as parity probes.
_PROBED_ENTRIES = 500
# A vocabulary with fewer entries loads so quickly that a second thread is not worth starting.
_MIN_ENTRIES_TO_PRELOAD = 20_000
# With more entries, the libraries load one after the other. Their peaks together would set the whole job's memory.
_MAX_ENTRIES_TO_LOAD_TOGETHER = 190_000


@dataclass
class Engines:
    """The engines of one tokenizer: `active` encodes the corpus, and must give the same ids as `reference`."""

    active: Engine
    reference: Engine
    cuts: Cuts | None
    reason: str  # why this engine is the active one, in words for the user

    @property
    def is_fast(self) -> bool:
        return self.active.name != REFERENCE

    def agree(self, texts: list[str]) -> bool:
        """Return whether the active engine and the reference give these texts the same ids."""
        column = strings(texts)
        return self.active.encode(column).equals(self.reference.encode(column))

    def fall_back(self, reason: str) -> None:
        """Stop using the fast engine. The router stays, since it also cuts long texts to bound memory."""
        self.active = Router(self.reference, None, self.cuts)
        self.reason = reason


class _FastChoice(NamedTuple):
    """The fast engine for a tokenizer, or None, and the reason for that."""

    engine: FastEngine | None
    reason: str


def choose_engines(spec: Spec, encode: EncodeConfig) -> Engines:
    """Return the engines for a tokenizer, with the fastest one that passes the parity probes as the active one."""
    fast, reason = _load_fast_engine(spec, encode.special_tokens, encode.engine)
    reference = TokenizersEngine.of_spec(spec, encode.special_tokens)
    cuts = find_cuts(spec, encode.special_tokens)
    engines = Engines(Router(reference, fast, cuts), reference, cuts, reason)
    if fast and not engines.agree(_parity_probes(spec)):
        obstacle = "the engines disagree on the parity probe"
        _refuse_if_forced(spec, encode.engine, obstacle)
        engines.fall_back(f"not {fast.name}, because {obstacle}")
    return engines


def check_forced_engine(spec: Spec, encode: EncodeConfig) -> None:
    """Raise ConfigError if the user insists on gigatoken, and it cannot take this tokenizer.

    Planning calls this, so that the error comes before anything is written, and even if nothing is left to encode.
    """
    if encode.engine == "gigatoken" and spec.has_vocabulary:
        _load_fast_engine(spec, encode.special_tokens, encode.engine)


def preload(spec: Spec, encode: EncodeConfig) -> None:
    """Load the reference and the fast engine side by side, since each takes seconds for a large vocabulary.

    This only fills caches: the spec keeps the compiled reference, and `_load_fast_engine` keeps its result.

        background thread   parse the reference | compile it          | release memory
        this thread         hash the tokenizer  | load the fast engine

    For the largest vocabularies, this thread waits for the whole first line before it loads. `release_memory` is called
    between the stages, so that what one has freed does not add to the peak of the next.
    """
    if spec.model_size < _MIN_ENTRIES_TO_PRELOAD or spec.mistyped:
        return
    # Both threads use these cached properties, so compute them before there is a second thread.
    _ = spec.effective
    reference_parsed = spec.parsed_event
    release_memory()
    with ThreadPoolExecutor(1) as background:
        compiling = background.submit(lambda: spec.loaded)
        # A tokenizer that fails to parse never sets the event, and neither does `tokenizers` 0.23.
        compiling.add_done_callback(lambda _: reference_parsed.set())
        compiled_and_released = background.submit(release_memory)
        # The tokenizer has not been validated yet. If it is faulty, validation will say what is wrong.
        with suppress(Exception):
            _ = spec.digest  # planning needs it later, and this thread would otherwise be idle
            # gigatoken holds the interpreter lock while it loads. Parsing needs that lock, and compiling does not.
            reference_parsed.wait()
            if spec.model_size > _MAX_ENTRIES_TO_LOAD_TOGETHER:
                release_memory()
                compiled_and_released.result()
            _load_fast_engine(spec, encode.special_tokens, encode.engine)


def counter_without_whitespace(spec: Spec, encode: EncodeConfig) -> Callable[[str], int] | None:
    """Return a function that counts a text's tokens as if the tokenizer had no added whitespace tokens.

    The statistics use it to say how many tokens those save. The result is None if the tokenizer has none.
    """
    whitespace_tokens = TokenText.of_spec(spec).added_whitespace
    if not whitespace_tokens:
        return None
    fast = _load_fast_engine(spec, encode.special_tokens, encode.engine).engine
    if isinstance(fast, GigatokenEngine) and fast.can_count_without_whitespace_tokens:
        # This saves compiling a second tokenizer, which takes 300 MB for Gemma.
        return fast.count_without_whitespace_tokens
    other_tokens = [token for content, token in spec.added.items() if content not in whitespace_tokens]
    compiled = compile_tokenizer(spec.effective | {"added_tokens": other_tokens, "post_processor": None})
    as_text = encode.special_tokens == "text"
    return lambda text: len(try_encode(compiled, text, as_text=as_text))


@lru_cache(maxsize=1)
def _load_fast_engine(spec: Spec, special_tokens: str, wanted: str) -> _FastChoice:
    """Try gigatoken, and then the table for BERT's normalizer. `wanted` is the value of `encode.engine`.

    `obstacle` is why gigatoken is not taken. That may show in the spec, when it loads, or only in the merges.
    """
    if wanted == "tokenizers":
        return _FastChoice(None, "encode.engine asks for it")
    obstacle = gigatoken_obstacle(spec)
    try:
        if obstacle is None:
            engine = GigatokenEngine(spec, special_tokens)
            release_memory()
            # A merge that is listed twice has two ranks, and the two libraries pick different ones.
            if not spec.merges.has_repeats:
                family = f"the {split_of(spec)} split" if spec.byte_level else "SentencePiece BPE"
                return _FastChoice(engine, f"{family} is tested, and it passed the parity probe")
            obstacle = "it lists a merge twice"
        if wanted == "auto" and has_bert_normalizer(spec):
            reason = f"not gigatoken, because {obstacle}; a table stands in for its normalizer"
            return _FastChoice(TableEngine(spec, special_tokens), reason)
    except (ValueError, RuntimeError) as error:
        # Either engine may refuse to load. If it was the table, gigatoken's obstacle is known already, and stays.
        obstacle = obstacle or f"gigatoken refuses it ({error})"
    _refuse_if_forced(spec, wanted, obstacle)
    return _FastChoice(None, f"not gigatoken, because {obstacle}")


def _refuse_if_forced(spec: Spec, wanted: str, obstacle: str | None) -> None:
    if obstacle and wanted == "gigatoken":
        raise ConfigError(
            f"encode.engine=gigatoken cannot encode {spec.files.origin} exactly: {obstacle}.",
            "Use encode.engine=auto or encode.engine=tokenizers.",
        )


def _parity_probes(spec: Spec) -> list[str]:
    """Return the texts on which a fast engine must give the same ids as the reference."""
    added_tokens_in_context = [f"a{token}b {token} {token}{token}\n" for token in spec.added]
    whitespace_runs = ["a" + " " * length + "b" + "\n" * length for length in range(1, 70, 3)]
    stride = max(1, len(spec.model_vocab) // _PROBED_ENTRIES)
    sampled_entries = islice(spec.model_vocab, 0, None, stride)
    entry_texts = map(TokenText.of_spec(spec).of, sampled_entries)
    return [*ALL_PROBES, *added_tokens_in_context, *whitespace_runs, *entry_texts]
