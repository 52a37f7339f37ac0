"""Load the tokenizer that a config names, and validate it."""

from dataclasses import dataclass
from functools import partial

from pipeline.chat.templates import choose_format, with_template_of
from pipeline.config import Config, TokenizerConfig, ValidateConfig
from pipeline.encoders import choose_encoder
from pipeline.encoders.encoder import EncoderOptions
from pipeline.errors import ConfigError, TokenizerError
from pipeline.output.recipe import Setting
from pipeline.progress import log
from pipeline.rules import Subject, Validation, check_tokenizer
from pipeline.tokenizer.borrowing import borrow
from pipeline.tokenizer.chosen_tokens import with_chosen_tokens
from pipeline.tokenizer.files import read_files, read_preset
from pipeline.tokenizer.framing import Framing
from pipeline.tokenizer.layout import assign_ids
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.training import check_trainable
from pipeline.tokenizing.checked import Checked


@dataclass(frozen=True)
class ValidTokenizer:
    """A tokenizer that has its vocabulary and has passed validation. `training` is how that was learned, if here."""

    spec: Spec
    validation: Validation
    training: dict[str, Setting] | None = None
    checked: Checked | None = None

    def log(self) -> None:
        validation = self.validation
        log.info("tokenizer %s: %s entries; %s", validation.tokenizer, f"{len(self.spec.vocab):,}", validation.tally())
        for finding in validation.findings:
            if finding.severity == "warning":
                log.warning("%s: %s", finding.rule, finding.message)


def load_tokenizer(config: Config, *, for_run: bool) -> Subject:
    spec, awaits_vocabulary = _read(config.tokenizer, config.train.vocab_size)
    spec = with_chosen_tokens(spec, config.encode)
    corpus = config.corpus
    chat = None
    if corpus.is_chat:
        spec = with_template_of(spec, config.chat)
        chat = choose_format(spec, config.chat, None)
    frame = partial(_framing, EncoderOptions(corpus, config.encode, config.chat))
    return Subject(
        spec, frame, config.encode, config.output.dtype, config.train.vocab_size, for_run, awaits_vocabulary, chat
    )


def _framing(options: EncoderOptions, spec: Spec) -> Framing:
    return choose_encoder(options.corpus)(spec, options).framing


def _read(options: TokenizerConfig, vocab_size: int | None) -> tuple[Spec, bool]:
    if options.path == "":  # an unset variable in a script must not fall back on the preset
        raise ConfigError("tokenizer.path is empty.", "Give a folder, a file or a Hub id.")
    spec = Spec.merge(read_files(options.path, options.revision) if options.path else read_preset(options.preset))
    vocabulary = options.vocabulary or (None if options.path else "train")
    if spec.has_vocabulary and (vocabulary or vocab_size):
        key = "tokenizer.vocabulary" if vocabulary else "train.vocab_size"
        raise ConfigError(f"{spec.files.origin} has a vocabulary already.", f"Leave out {key}.")
    readable = not spec.mistyped and not any(file.problem for file in spec.files.by_kind.values())
    if vocabulary not in (None, "train") and readable:
        spec = borrow(spec, Spec.merge(read_files(str(vocabulary))), vocab_size)
    return spec, vocabulary == "train"


def examine(subject: Subject, options: ValidateConfig) -> Validation:
    validation = check_tokenizer(subject, options)
    if validation.ok and subject.awaits_vocabulary:
        check_trainable(subject.spec)
        assign_ids(subject.spec, subject.vocab_size)
    return validation


def require_valid(subject: Subject, options: ValidateConfig) -> Validation:
    validation = examine(subject, options)
    if not validation.ok:
        failing = ("error", "warning") if options.strict else ("error",)
        findings = "\n".join(str(finding) for finding in validation.findings if finding.severity in failing)
        raise TokenizerError(
            f"{validation.tokenizer} fails validation ({validation.tally()}):\n{findings}",
            "Nothing was tokenized. Mend the tokenizer, or waive a rule with validate.ignore=[RULE].",
        )
    return validation
