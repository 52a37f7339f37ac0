"""Load the tokenizer that a config names, and validate it.

A tokenizer's vocabulary comes from one of three places: its own files, another tokenizer (`tokenizer.vocabulary=PATH`),
or training. In the last case, what is loaded here is a *skeleton* that awaits its vocabulary. The skeleton is validated
first, so that a fault shows before the training. `vocabulary.py` then trains it, and validates the result again.

The tokens of `train.add_tokens` are appended here. Those of `train.extend` are learned later, as for a skeleton.
"""

from dataclasses import dataclass
from functools import partial

from pipeline.build.checked import CheckedTokenizer
from pipeline.config import Config, TokenizerConfig, ValidateConfig
from pipeline.encode import choose_encoder
from pipeline.encode.encoder import EncoderOptions
from pipeline.errors import ConfigError, TokenizerError
from pipeline.output.recipe import Setting
from pipeline.progress import log
from pipeline.tokenizer.chosen_tokens import with_chosen_tokens
from pipeline.tokenizer.files import read_files, read_preset
from pipeline.tokenizer.framing import Framing
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.vocabulary.appending import add_special_tokens
from pipeline.tokenizer.vocabulary.borrowing import borrow
from pipeline.tokenizer.vocabulary.extending import check_extendable
from pipeline.tokenizer.vocabulary.layout import assign_ids
from pipeline.tokenizer.vocabulary.training import check_trainable
from pipeline.validation import Subject, Validation, check_tokenizer


@dataclass(frozen=True)
class ValidTokenizer:
    """A tokenizer that has its vocabulary and has passed validation."""

    spec: Spec
    validation: Validation
    # The settings with which tokenmill trained the vocabulary, if it did.
    training: dict[str, Setting] | None = None
    # What the commit stores so that the next run can skip the validation.
    checked: CheckedTokenizer | None = None

    def log(self) -> None:
        validation = self.validation
        log.info("tokenizer %s: %s entries; %s", validation.tokenizer, f"{len(self.spec.vocab):,}", validation.tally())
        for finding in validation.findings:
            if finding.severity == "warning":
                log.warning("%s: %s", finding.rule, finding.message)


def load_tokenizer(config: Config, *, for_run: bool) -> Subject:
    """Return the tokenizer together with how it will be used, which is what the rules of validation look at."""
    options = config.tokenizer
    # A preset has no vocabulary of its own, so it is trained unless the user names one to borrow.
    vocabulary = options.vocabulary or (None if options.path else "train")
    spec = _read_spec(options, vocabulary, config.train.vocab_size)
    if config.train.extend:
        _require_extendable(spec, vocabulary)
    spec = add_special_tokens(spec, config.train.add_tokens)
    spec = with_chosen_tokens(spec, config.encode)
    spec, chat = choose_encoder(config.corpus).choose_template(spec, config.chat)
    frame = partial(_framing, EncoderOptions(config.corpus, config.encode, config.chat))
    awaits_vocabulary = vocabulary == "train"
    return Subject(
        spec, frame, config.encode, config.output.dtype, config.train.vocab_size, for_run, awaits_vocabulary, chat
    )


def learns_from_corpus(subject: Subject, config: Config) -> bool:
    """Return whether the tokenizer that `load_tokenizer` gave is still to be trained or extended."""
    return subject.awaits_vocabulary or bool(config.train.extend)


def _require_extendable(spec: Spec, vocabulary: str | None) -> None:
    if vocabulary == "train":
        raise ConfigError(
            f"train.extend adds to a pretrained vocabulary, and {spec.files.origin} has none.",
            "Give the pretrained tokenizer as tokenizer.path. To size a new vocabulary, use train.vocab_size.",
        )
    if spec.has_vocabulary:  # validation reports a missing one
        check_extendable(spec)


def _read_spec(options: TokenizerConfig, vocabulary: str | None, vocab_size: int | None) -> Spec:
    # An unset variable in a script must not fall back on the preset.
    if options.path == "":
        raise ConfigError("tokenizer.path is empty.", "Give a folder, a file or a Hub id.")
    files = read_files(options.path, options.revision) if options.path else read_preset(options.preset)
    spec = Spec.merge(files)
    if spec.has_vocabulary and (vocabulary or vocab_size):
        key = "tokenizer.vocabulary" if vocabulary else "train.vocab_size"
        raise ConfigError(
            f"{spec.files.origin} has a vocabulary already.", f"Leave out {key}. To add to it, use train.extend."
        )
    # Faulty files borrow nothing. Validation will report their faults.
    if vocabulary is None or vocabulary == "train" or not spec.is_readable:
        return spec
    if not options.path:  # a preset has a fixed size, which its last id may imply
        vocab_size = assign_ids(spec, vocab_size).size
    return borrow(spec, Spec.merge(read_files(vocabulary)), vocab_size)


def _framing(options: EncoderOptions, spec: Spec) -> Framing:
    """Return the tokens that the run's encoder would put around each document."""
    return choose_encoder(options.corpus)(spec, options).framing


def run_validation(subject: Subject, options: ValidateConfig) -> Validation:
    """Apply all rules, and return their findings. It raises only for a valid skeleton that cannot be trained."""
    validation = check_tokenizer(subject, options)
    if validation.ok and subject.awaits_vocabulary:
        check_trainable(subject.spec)
        assign_ids(subject.spec, subject.vocab_size)  # It is called only for the errors that it raises.
    return validation


def require_valid(subject: Subject, options: ValidateConfig) -> Validation:
    """Validate the tokenizer, and raise if it fails."""
    validation = run_validation(subject, options)
    if not validation.ok:
        failing = ("error", "warning") if options.strict else ("error",)
        findings = "\n".join(str(finding) for finding in validation.findings if finding.severity in failing)
        raise TokenizerError(
            f"{validation.tokenizer} fails validation ({validation.tally()}):\n{findings}",
            "Nothing was tokenized. Correct the tokenizer, or waive a rule with validate.ignore=[RULE].",
        )
    return validation
