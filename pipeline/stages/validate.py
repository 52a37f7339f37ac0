"""`validate`: load the tokenizer that a config names, and check it."""

from pipeline.config import Config, check
from pipeline.errors import ConfigError, TokenizerError
from pipeline.rules import Subject, Validation, check_tokenizer
from pipeline.tokenizer.assemble import lay_out
from pipeline.tokenizer.borrow import borrow
from pipeline.tokenizer.files import read_files, read_preset
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.training import check_trainable


def validate(config: Config) -> Validation:
    """Report every finding. A faulty tokenizer does not raise: see `ok` on the result."""
    check(config)
    return _examine(load_tokenizer(config, for_run=False))


def load_tokenizer(config: Config, *, for_run: bool) -> Subject:
    options = config.tokenizer
    if options.path == "":  # an unset variable in a script must not fall back on the preset
        raise ConfigError("tokenizer.path is empty.", "Give a folder, a file or a Hub id.")
    spec = Spec.merge(read_files(options.path, options.revision) if options.path else read_preset(options.preset))
    vocabulary = options.vocabulary or (None if options.path else "train")
    if spec.has_vocabulary and (vocabulary or config.train.vocab_size):
        key = "tokenizer.vocabulary" if vocabulary else "train.vocab_size"
        raise ConfigError(f"{spec.files.origin} has a vocabulary already.", f"Leave out {key}.")
    readable = not spec.mistyped and not any(file.problem for file in spec.files.by_kind.values())
    if vocabulary not in (None, "train") and readable:
        spec = borrow(spec, Spec.merge(read_files(str(vocabulary))), config.train.vocab_size)
    return Subject(spec, config, for_run, awaits_vocabulary=vocabulary == "train")


def _examine(subject: Subject) -> Validation:
    validation = check_tokenizer(subject)
    if validation.ok and subject.awaits_vocabulary:
        check_trainable(subject.spec)
        lay_out(subject.spec, subject.config.train.vocab_size)
    return validation


def require_valid(subject: Subject) -> Validation:
    validation = _examine(subject)
    if not validation.ok:
        failing = ("error", "warning") if subject.config.validate.strict else ("error",)
        findings = "\n".join(str(finding) for finding in validation.findings if finding.severity in failing)
        raise TokenizerError(
            f"{validation.tokenizer} fails validation ({validation.tally()}):\n{findings}",
            "Nothing was tokenized. Mend the tokenizer, or waive a rule with validate.ignore=[RULE].",
        )
    return validation
