"""Look at the output and the corpus, and decide what a run would do.

`tokenmill plan` prints the plan and `tokenmill run` carries it out, so the two cannot disagree. There are two steps:

1. `Planner.of` loads and validates the tokenizer. It needs no lock, so a faulty tokenizer leaves no folder behind.
2. `Planner.plan` reads the output's state, lists the corpus, and builds the job. A run calls it under the lock.
"""

from dataclasses import dataclass, replace

from pipeline.build.changes import log_listing, refuse_losses
from pipeline.build.checked import CheckedTokenizer
from pipeline.build.job import TokenizeJob, read_published
from pipeline.build.part_search import PartSearch
from pipeline.build.pending_ledger import PendingLedger, TakedownRequest
from pipeline.build.takedowns import Takedowns
from pipeline.build.tokenizer import ValidTokenizer, learns_from_corpus, load_tokenizer, require_valid
from pipeline.build.vocabulary import Vocabulary
from pipeline.config import Config
from pipeline.errors import RefusedError
from pipeline.output.output import Output
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.progress import log
from pipeline.read.listing.files import Listing, list_corpus
from pipeline.tokenizer.engines.choice import check_forced_engine, preload
from pipeline.validation import Validation
from pipeline.validation.rule import Subject


@dataclass(frozen=True)
class Plan:
    """What a run would do."""

    head: Head
    previous: Snapshot | None
    listing: Listing
    # None if a vocabulary would first have to be trained, or if the run was refused before its job was built.
    job: TokenizeJob | None
    # Why a run must stop, if it must. It is returned and not raised, since `tokenmill plan` prints the plan anyway.
    refusal: RefusedError | None


@dataclass(frozen=True)
class Planner:
    """Plans a run with a tokenizer that has passed validation."""

    config: Config
    output: Output
    search: PartSearch
    request: TakedownRequest
    subject: Subject
    validation: Validation
    checked: CheckedTokenizer | None

    @classmethod
    def of(cls, config: Config, output: Output, search: PartSearch, request: TakedownRequest) -> "Planner":
        """Load the tokenizer, and validate it unless the output remembers that it has passed."""
        subject = load_tokenizer(config, for_run=True)
        spec = subject.spec
        key = CheckedTokenizer.key_of(spec, config)
        checked = CheckedTokenizer.read(output.storage, key)
        if checked:
            spec.restore(checked.slow_properties)
            return cls(config, output, search, request, subject, checked.validation, checked)

        # A chat template writes special tokens as text, so its engine must match them.
        engine_options = replace(config.encode, special_tokens="match") if subject.chat else config.encode
        if not config.train.extend:  # else this tokenizer is not the one that encodes
            preload(spec, engine_options)
        validation = require_valid(subject, config.validate)
        check_forced_engine(spec, config.encode)
        if not learns_from_corpus(subject, config):
            checked = CheckedTokenizer(key, validation, spec.slow_properties())
        return cls(config, output, search, request, subject, validation, checked)

    def plan(self, listing: Listing | None = None, *, may_train: bool) -> Plan:
        """Plan a run. The corpus is listed unless a `listing` is given. `may_train` allows training a vocabulary."""
        config = self.config
        head, previous = read_published(self.output, rebuild=config.output.rebuild)
        listing = listing or list_corpus(config.corpus)
        log_listing(listing, config.corpus)
        ledger = PendingLedger(self.output, self.request, previous.manifest if previous else None)
        job = None
        try:
            refuse_losses(previous, listing, config.corpus.max_removed_fraction)
            ledger.refuse_other_id_field()
            tokenizer = self._tokenizer(previous, listing, ledger.takedowns, may_train=may_train)
            if tokenizer:
                tokenizer.log()
                job = TokenizeJob(config, self.output, head, previous, tokenizer, listing, self.search, ledger)
                job.refuse_other_recipe()
        except RefusedError as refusal:
            return Plan(head, previous, listing, job, refusal)
        ledger.log_unlisted()
        if config.encode.eos is False and config.encode.special_tokens == "text" and not self.subject.chat:
            log.warning("with encode.eos=false, no token marks the end of a document")
        return Plan(head, previous, listing, job, None)

    def _tokenizer(
        self, previous: Snapshot | None, listing: Listing, takedowns: Takedowns, *, may_train: bool
    ) -> ValidTokenizer | None:
        """Return the tokenizer with its vocabulary, or None if it needs training and `may_train` is false."""
        if not learns_from_corpus(self.subject, self.config):
            return ValidTokenizer(self.subject.spec, self.validation, checked=self.checked)
        vocabulary = Vocabulary(self.subject, self.config, self.output.storage, previous)
        if may_train or vocabulary.stored():
            return vocabulary.load_or_train(listing, takedowns)
        vocabulary.refuse_retraining()
        return None
