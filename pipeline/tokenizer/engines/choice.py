"""Choose the engine for a tokenizer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from pipeline.arrays import strings
from pipeline.config import EncodeConfig
from pipeline.errors import ConfigError
from pipeline.memory import release_memory
from pipeline.tokenizer.engines.families import gigatoken_obstacle, has_bert_normalizer, split_of
from pipeline.tokenizer.engines.giga import GigatokenEngine
from pipeline.tokenizer.engines.reference import Engine, TokenizersEngine
from pipeline.tokenizer.engines.routing import Cuts, FastEngine, Router, find_cuts
from pipeline.tokenizer.engines.wordpiece import TableEngine
from pipeline.tokenizer.library import compile_tokenizer, plain_ids
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText

REFERENCE = TokenizersEngine.name
_PROBED_ENTRIES = 500
_WORTH_PRELOADING = 20_000
# With more entries, the two libraries' peaks together would set the memory of the whole job.
_LOADED_IN_TURN = 190_000


@dataclass
class Engines:
    """The engine in use, why it is, and the one that it must agree with."""

    active: Engine
    reference: Engine
    cuts: Cuts | None
    reason: str

    @property
    def is_fast(self) -> bool:
        return self.active.name != REFERENCE

    def agree(self, texts: list[str]) -> bool:
        column = strings(texts)
        return self.active.encode(column).equals(self.reference.encode(column))

    def fall_back(self, reason: str) -> None:
        self.active = Router(self.reference, None, self.cuts)
        self.reason = reason


def preload(spec: Spec, encode: EncodeConfig) -> None:
    """Compile the reference on one core while the fast engine loads on another. Each takes seconds if large."""
    if spec.model_size < _WORTH_PRELOADING or spec.mistyped:
        return
    _ = spec.effective
    parsed = spec.parsed
    release_memory()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(getattr, spec, "loaded").add_done_callback(lambda _: parsed.set())
        compiling = thread.submit(release_memory)
        with suppress(Exception):  # validation is still to come, and says what is wrong
            _ = spec.digest
            parsed.wait()  # gigatoken keeps the interpreter lock while it loads, and the thread would stand still
            if spec.model_size > _LOADED_IN_TURN:
                release_memory()
                compiling.result()
            _load_fast_engine(spec, encode.special_tokens, encode.engine)


@lru_cache(maxsize=1)
def _load_fast_engine(spec: Spec, special_tokens: str, choice: str) -> tuple[FastEngine | None, str]:
    """The engine if there is one, and why."""
    encode = EncodeConfig(special_tokens=special_tokens, engine=choice)
    if encode.engine == "tokenizers":
        return None, "encode.engine asks for it"
    obstacle = gigatoken_obstacle(spec)
    try:
        if obstacle is None:
            family = f"the {split_of(spec)} split" if spec.byte_level else "SentencePiece BPE"
            engine = GigatokenEngine(spec, encode.special_tokens)
            release_memory()
            if not spec.merges.has_repeats:  # of two equal merges, the engines give different ones the say
                return engine, f"{family} is tested, and it passed the parity probe"
            obstacle = "it lists a merge twice"
        if has_bert_normalizer(spec) and encode.engine == "auto":
            reason = f"not gigatoken, because {obstacle}; a table stands in for its normalizer"
            return TableEngine(spec, encode.special_tokens), reason
    except (ValueError, RuntimeError) as error:
        obstacle = obstacle or f"gigatoken refuses it ({error})"
    _refuse_if_forced(spec, encode, obstacle)
    return None, f"not gigatoken, because {obstacle}"


def choose_engines(spec: Spec, encode: EncodeConfig) -> Engines:
    fast, reason = _load_fast_engine(spec, encode.special_tokens, encode.engine)
    reference = TokenizersEngine.of_spec(spec, encode.special_tokens)
    cuts = find_cuts(spec, encode.special_tokens)
    engines = Engines(Router(reference, fast, cuts), reference, cuts, reason)
    if fast and not engines.agree(_parity_probes(spec)):
        obstacle = "the engines disagree on the parity probe"
        _refuse_if_forced(spec, encode, obstacle)
        engines.fall_back(f"not {fast.name}, because {obstacle}")
    return engines


def counter_without_whitespace(spec: Spec, encode: EncodeConfig) -> Callable[[str], int] | None:
    """How many tokens a text would take without the added whitespace tokens, if there are any."""
    whitespace = TokenText.of_spec(spec).added_whitespace
    fast = _load_fast_engine(spec, encode.special_tokens, encode.engine)[0]
    if not whitespace:
        return None
    if isinstance(fast, GigatokenEngine) and fast.skips_tokens:  # which spares Gemma a second tokenizer of 300 MB
        return fast.count_without_whitespace_tokens
    tokens = [token for text, token in spec.added.items() if text not in whitespace]
    compiled = compile_tokenizer(spec.effective | {"added_tokens": tokens, "post_processor": None})
    return lambda text: len(plain_ids(compiled, text, as_text=encode.special_tokens == "text"))


def check_forced_engine(spec: Spec, encode: EncodeConfig) -> None:
    """Refuse early, and also where no part turns out to be missing."""
    if encode.engine == "gigatoken" and spec.has_vocabulary:
        _load_fast_engine(spec, encode.special_tokens, encode.engine)


def _refuse_if_forced(spec: Spec, encode: EncodeConfig, obstacle: str | None) -> None:
    if obstacle and encode.engine == "gigatoken":
        raise ConfigError(
            f"encode.engine=gigatoken cannot encode {spec.files.origin} exactly: {obstacle}.",
            "Use encode.engine=auto or encode.engine=tokenizers.",
        )


def _parity_probes(spec: Spec) -> list[str]:
    """Awkward texts, each added token in context, and entries from all over the vocabulary."""
    entries = islice(spec.model_vocab, 0, None, max(1, len(spec.model_vocab) // _PROBED_ENTRIES))
    return [
        *ALL_PROBES,
        *(f"a{token}b {token} {token}{token}\n" for token in spec.added),
        *(f"a{' ' * run}b{chr(10) * run}" for run in range(1, 70, 3)),
        *map(TokenText.of_spec(spec).of, entries),
    ]
