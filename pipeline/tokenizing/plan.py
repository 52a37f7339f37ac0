"""Look at the output and the corpus, and decide what a run would do. `plan` prints that, and `tokenize` runs it."""

from dataclasses import dataclass, replace

from pipeline.config import Config
from pipeline.corpus.listing.files import Listing, list_corpus
from pipeline.errors import RefusedError
from pipeline.output.output import Output
from pipeline.output.snapshot import Snapshot
from pipeline.output.state import Head
from pipeline.progress import log
from pipeline.rules import Validation
from pipeline.rules.rule import Subject
from pipeline.tokenizer.engines.choice import check_forced_engine, preload
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.changes import log_listing, refuse_losses
from pipeline.tokenizing.checked import Checked
from pipeline.tokenizing.job import TokenizeJob, read_published
from pipeline.tokenizing.tokenizer import ValidTokenizer, load_tokenizer, require_valid
from pipeline.tokenizing.vocabulary import Vocabulary


@dataclass(frozen=True)
class Plan:
    """There is no `job` while the vocabulary is still to be trained. `refusal` is why a run must stop, if it must."""

    head: Head
    previous: Snapshot | None
    listing: Listing
    job: TokenizeJob | None
    refusal: RefusedError | None


@dataclass(frozen=True)
class Planner:
    config: Config
    output: Output
    scan: BlockedIdScan
    subject: Subject
    validation: Validation
    checked: Checked | None

    @classmethod
    def of(cls, config: Config, output: Output, scan: BlockedIdScan) -> "Planner":
        subject = load_tokenizer(config, for_run=True)
        spec = subject.spec
        key = Checked.key_of(spec, config)
        if checked := Checked.read(output.storage, key):
            spec.restore(checked.costly)
            return cls(config, output, scan, subject, checked.validation, checked)
        preload(spec, replace(config.encode, special_tokens="match") if subject.chat else config.encode)
        validation = require_valid(subject, config.validate)
        check_forced_engine(spec, config.encode)
        checked = None if subject.awaits_vocabulary else Checked(key, validation, spec.slow_properties())
        return cls(config, output, scan, subject, validation, checked)

    def plan(self, listing: Listing | None = None, *, may_train: bool) -> Plan:
        config = self.config
        head, previous = read_published(self.output, rebuild=config.output.rebuild)
        listing = listing or list_corpus(config.corpus)
        log_listing(listing, config.corpus)
        job = None
        try:
            refuse_losses(previous, listing, config.corpus.max_removed_fraction)
            if tokenizer := self._tokenizer(previous, listing, may_train=may_train):
                tokenizer.log()
                job = TokenizeJob(config, self.output, head, previous, tokenizer, listing, self.scan)
                job.refuse_other_rows()
        except RefusedError as refusal:
            return Plan(head, previous, listing, job, refusal)
        if config.encode.eos is False and config.encode.special_tokens == "text" and not self.subject.chat:
            log.warning("with encode.eos=false, no token marks the end of a document")
        return Plan(head, previous, listing, job, None)

    def _tokenizer(self, previous: Snapshot | None, listing: Listing, *, may_train: bool) -> ValidTokenizer | None:
        if not self.subject.awaits_vocabulary:
            return ValidTokenizer(self.subject.spec, self.validation, checked=self.checked)
        vocabulary = Vocabulary(self.subject, self.config, self.output.storage, previous)
        if may_train or vocabulary.stored():
            return vocabulary.valid(listing, self.scan.blocklist)
        vocabulary.refuse_retraining()
        return None
