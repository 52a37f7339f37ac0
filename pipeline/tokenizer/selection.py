"""Choose the engine for a tokenizer."""

from dataclasses import dataclass

from pipeline.arrays import strings
from pipeline.config import EncodeConfig
from pipeline.errors import ConfigError
from pipeline.tokenizer.engine import Engine, TokenizersEngine
from pipeline.tokenizer.giga import GigatokenEngine, unsupported
from pipeline.tokenizer.probes import ALL_PROBES
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.surfaces import Surfaces

_PROBED_ENTRIES = 500


@dataclass
class Engines:
    """The engine in use, why it is, and the one that it must agree with."""

    active: Engine
    reference: Engine
    reason: str

    def agree(self, texts: list[str]) -> bool:
        if self.active is self.reference:
            return True
        column = strings(texts)
        return self.active.encode(column).equals(self.reference.encode(column))

    def fall_back(self, reason: str) -> None:
        self.active, self.reason = self.reference, reason


def choose_engines(spec: Spec, encode: EncodeConfig) -> Engines:
    reference = TokenizersEngine(spec, encode.special_tokens)
    if encode.engine == "tokenizers":
        return Engines(reference, reference, "encode.engine asks for it")
    obstacle = unsupported(spec)
    if obstacle is None:
        try:
            fast = GigatokenEngine(spec, encode.special_tokens, reference)
        except (ValueError, RuntimeError) as error:
            obstacle = f"gigatoken refuses it ({error})"
        else:
            engines = Engines(fast, reference, "a byte-level BPE of a tested shape that passed the parity probe")
            if engines.agree(_parity_probes(spec)):
                return engines
            obstacle = "the engines disagree on the parity probe"
    _refuse_if_forced(spec, encode, obstacle)
    return Engines(reference, reference, f"not gigatoken, because {obstacle}")


def check_forced_engine(spec: Spec, encode: EncodeConfig) -> None:
    """Refuse early, and also where no part turns out to be missing."""
    if encode.engine == "gigatoken" and spec.has_vocabulary:
        _refuse_if_forced(spec, encode, unsupported(spec))


def _refuse_if_forced(spec: Spec, encode: EncodeConfig, obstacle: str | None) -> None:
    if obstacle and encode.engine == "gigatoken":
        raise ConfigError(
            f"encode.engine=gigatoken cannot encode {spec.files.origin} exactly: {obstacle}.",
            "Use encode.engine=auto or encode.engine=tokenizers.",
        )


def _parity_probes(spec: Spec) -> list[str]:
    """Awkward texts, each added token in context, and entries from all over the vocabulary."""
    surfaces = Surfaces.of_spec(spec)
    entries = list(spec.model_vocab)[:: max(1, len(spec.model_vocab) // _PROBED_ENTRIES)]
    return [
        *ALL_PROBES,
        *(f"a{token}b {token} {token}{token}\n" for token in spec.added),
        *(f"a{' ' * run}b{chr(10) * run}" for run in range(1, 70, 3)),
        *map(surfaces.of, entries),
    ]
