"""`validate`: load the tokenizer that a config names, and check it."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.rules import Validation
from pipeline.tokenizing.tokenizer import examine, load_tokenizer


def validate(config: Config) -> Validation:
    """Report every finding. A faulty tokenizer does not raise: see `ok` on the result."""
    check(config)
    return examine(load_tokenizer(config, for_run=False), config.validate)
