"""Learn a vocabulary once, and keep it in the output for every later run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from pipeline.config import Config
from pipeline.corpus.batch import Batch
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing.files import Listing
from pipeline.corpus.masking import Masker
from pipeline.corpus.training_sample import draw_sample
from pipeline.corpus.units import divide
from pipeline.encoders import choose_encoder
from pipeline.errors import DamagedError
from pipeline.jobs.pool import Call, Pool
from pipeline.jobs.scan import Scanner
from pipeline.output.recipe import Setting, differences, digest, recipe_refusal
from pipeline.output.snapshot import Snapshot
from pipeline.progress import Progress, log, size
from pipeline.rules import Subject
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import Storage
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.layout import assign_ids, with_vocabulary
from pipeline.tokenizer.spec import COMPONENTS
from pipeline.tokenizer.training import DEFAULT_SIZE, learn
from pipeline.tokenizing.tokenizer import ValidTokenizer, require_valid
from pipeline.version import FORMAT_VERSION

VOCABULARIES = "vocabularies"


class _Trained(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Setting]
    tokenizer: dict[str, Any]


class Vocabulary:
    """The vocabulary that a config asks for. The corpus is not among its settings: it may change."""

    def __init__(self, skeleton: Subject, config: Config, storage: Storage, published: Snapshot | None) -> None:
        self._skeleton = skeleton
        self._config = config
        self._storage = storage
        self._published = published
        options = config.train
        spec = skeleton.spec
        self._layout = assign_ids(spec, options.vocab_size)
        self._size = self._layout.size or DEFAULT_SIZE
        self.settings: dict[str, Setting] = {
            "tokenizer config": digest([list(self._layout.added.values()), [spec.stored.get(n) for n in COMPONENTS]]),
            "train.vocab_size": self._size,
            "train.sample_mb": float(options.sample_mb),
            "train.seed": options.seed,
            **({"corpus.mask": sorted(config.corpus.mask)} if config.corpus.mask else {}),
        }
        self.path = f"{VOCABULARIES}/{digest(self.settings)}.json"

    def stored(self) -> Subject | None:
        """The trained tokenizer, if the output has it: in the published snapshot, or else in a file of its own."""
        published = self._published
        is_used = published is not None and published.manifest.tokenizer.training == self.settings
        if published and is_used and published.has(f"tokenizer/{TOKENIZER}"):
            return self._complete(published.read_json(f"tokenizer/{TOKENIZER}", Json))
        data = self._storage.read(self.path)
        if trained := decode_or_none(data, _Trained):
            return self._complete(trained.tokenizer)
        if (data is not None or is_used) and not self._config.output.rebuild:
            raise DamagedError(
                f"{self._storage.root}/{self.path}, the trained vocabulary, is missing or corrupt.",
                "Restore it from a backup, or train again and replace every row with output.rebuild=true.",
            )
        return None

    def _complete(self, tokenizer: Json) -> Subject:
        spec = with_vocabulary(self._skeleton.spec, tokenizer, self._skeleton.vocab_size)
        return replace(self._skeleton, spec=spec, awaits_vocabulary=False)

    def refuse_retraining(self) -> None:
        """Raise if training would replace a tokenizer that somebody may be using."""
        origin = self._skeleton.spec.files.origin
        if self._published:
            info = self._published.manifest.tokenizer
            saved = (info.training or {}) | {"tokenizer": info.origin}
        elif self._storage.children("tokenizer") and (names := self._storage.children(VOCABULARIES)):
            other = decode_or_none(self._storage.read(f"{VOCABULARIES}/{names[0]}"), _Trained)
            saved = (other.settings if other else {}) | {"tokenizer": origin}
        else:
            return
        if not self._config.output.rebuild:
            raise recipe_refusal(self._storage.root, differences(saved, self.settings | {"tokenizer": origin}))

    def valid(self, listing: Listing, blocklist: Blocklist) -> ValidTokenizer:
        """The tokenizer with this vocabulary, which is trained if the output does not have it."""
        subject = self._trained(listing, blocklist)
        return ValidTokenizer(subject.spec, require_valid(subject, self._config.validate), self.settings)

    def _trained(self, listing: Listing, blocklist: Blocklist) -> Subject:
        before = self._storage.read_versioned(self.path)
        if subject := self.stored():
            return subject
        self.refuse_retraining()
        corpus = self._config.corpus
        units = divide(listing.require_shards().shards, corpus)
        encoder = choose_encoder(corpus)

        masker = Masker.of(encoder.fields(corpus), self._skeleton.spec.special_texts, as_text=True)

        def texts_of(batch: Batch) -> Iterator[str]:
            return encoder.training_texts(masker.without_markers(masker(blocklist.drop_blocked(batch))), corpus)

        sample = draw_sample(units, encoder.fields(corpus), texts_of, self._config.train)
        log.info("training %s entries on a sample of %s", f"{self._size:,}", size(sum(map(len, sample))))
        # The trainer runs in a process of its own, which can be stopped at once and gives its memory back.
        train = partial(learn, self._skeleton.spec, self._layout, self._size, sample)
        fork = Scanner.of(self._storage, self._config).fork
        with Pool() as pool, Progress("training", None) as progress:
            ((_, tokenizer),) = pool.run(train, [Call("the vocabulary", ())], progress, size=1, fork=fork)
        if isinstance(tokenizer, BaseException):
            raise tokenizer
        # Tasks that start together may each train. The first to store its result decides for all.
        stored = seal(_Trained(settings=self.settings, tokenizer=tokenizer), indented=False)
        self._storage.swap(self.path, stored, before[1] if before else None)
        return self.stored() or self._complete(tokenizer)
