"""Train a vocabulary once, and keep it in the output for every later run.

A vocabulary that was trained again on a grown corpus would give other ids, and so change every row. So it is stored
under a hash of its training settings, in `vocabularies/`, and the corpus is not among those settings. A run takes it
from the published snapshot or from that file, and trains only if neither has it:

1. Draw a sample of the corpus, without the takedowns and with personal data masked.
2. Train on it in a process of its own.
3. Store the result, unless another process has stored one meanwhile. Then use what is stored.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from pipeline.build.takedowns import Takedowns
from pipeline.build.tokenizer import ValidTokenizer, require_valid
from pipeline.config import Config
from pipeline.encode import choose_encoder
from pipeline.errors import DamagedError
from pipeline.execution.pool import Call, Pool
from pipeline.execution.scan import Scanner
from pipeline.output.recipe import Setting, differences, digest, recipe_refusal
from pipeline.output.snapshot import Snapshot
from pipeline.progress import Progress, log, size
from pipeline.read.batch import Batch
from pipeline.read.listing.files import Listing
from pipeline.read.masking import Masker
from pipeline.read.training_sample import plan_sample
from pipeline.read.units import divide
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import Storage
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.layout import assign_ids, with_vocabulary
from pipeline.tokenizer.spec import COMPONENTS
from pipeline.tokenizer.training import DEFAULT_SIZE, learn
from pipeline.validation import Subject
from pipeline.version import FORMAT_VERSION

VOCABULARIES = "vocabularies"


class _VocabularyFile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Setting]
    tokenizer: dict[str, Any]


class Vocabulary:
    """The vocabulary that a config asks for. `skeleton` is the tokenizer that awaits it."""

    def __init__(self, skeleton: Subject, config: Config, storage: Storage, published: Snapshot | None) -> None:
        self._skeleton = skeleton
        self._config = config
        self._storage = storage
        self._published = published
        options = config.train
        spec = skeleton.spec
        self._layout = assign_ids(spec, options.vocab_size)
        self._size = self._layout.size or DEFAULT_SIZE
        added_tokens = list(self._layout.added.values())
        components = [spec.stored.get(name) for name in COMPONENTS]
        self.settings: dict[str, Setting] = {
            "tokenizer config": digest([added_tokens, components]),
            "train.vocab_size": self._size,
            "train.sample_mb": float(options.sample_mb),
            "train.seed": options.seed,
        }
        if config.corpus.mask:
            self.settings["corpus.mask"] = sorted(config.corpus.mask)
        self.path = f"{VOCABULARIES}/{digest(self.settings)}.json"

    def load_or_train(self, listing: Listing, takedowns: Takedowns) -> ValidTokenizer:
        """Return the validated tokenizer with this vocabulary, which is trained if the output does not have it."""
        # There can be a damaged file, which `output.rebuild` allows us to replace.
        _, version = self._storage.read_versioned(self.path) or (None, None)
        subject = self.stored()
        if subject is None:
            self.refuse_retraining()
            tokenizer = self._train(self._draw_sample(listing, takedowns))
            # Shares that start together may each train. The first to store its result decides for all.
            content = seal(_VocabularyFile(settings=self.settings, tokenizer=tokenizer), indented=False)
            self._storage.swap(self.path, content, version)
            subject = self.stored() or self._with_vocabulary(tokenizer)
        return ValidTokenizer(subject.spec, require_valid(subject, self._config.validate), self.settings)

    def stored(self) -> Subject | None:
        """Return the trained tokenizer if the output has it: in the published snapshot, or else in its own file."""
        published = self._published
        is_in_use = published is not None and published.manifest.tokenizer.training == self.settings
        if published and is_in_use and published.has(f"tokenizer/{TOKENIZER}"):
            return self._with_vocabulary(published.read_json(f"tokenizer/{TOKENIZER}", Json))
        data = self._storage.read(self.path)
        file = decode_or_none(data, _VocabularyFile)
        if file:
            return self._with_vocabulary(file.tokenizer)
        was_trained = data is not None or is_in_use
        if was_trained and not self._config.output.rebuild:
            raise DamagedError(
                f"{self._storage.root}/{self.path}, the trained vocabulary, is missing or corrupt.",
                "Restore it from a backup, or train again and replace every row with output.rebuild=true.",
            )
        return None

    def refuse_retraining(self) -> None:
        """Raise if training would replace a tokenizer that somebody may be using, unless `output.rebuild` is set."""
        origin = self._skeleton.spec.files.origin
        if self._published:
            info = self._published.manifest.tokenizer
            saved = (info.training or {}) | {"tokenizer": info.origin}
        elif self._storage.children("tokenizer") and (names := self._storage.children(VOCABULARIES)):
            # `tokenmill train` has written a tokenizer, and no run has published yet.
            other = decode_or_none(self._storage.read(f"{VOCABULARIES}/{names[0]}"), _VocabularyFile)
            saved = (other.settings if other else {}) | {"tokenizer": origin}
        else:
            return
        if not self._config.output.rebuild:
            raise recipe_refusal(self._storage.root, differences(saved, self.settings | {"tokenizer": origin}))

    def _with_vocabulary(self, tokenizer: Json) -> Subject:
        spec = with_vocabulary(self._skeleton.spec, tokenizer, self._skeleton.vocab_size)
        return replace(self._skeleton, spec=spec, awaits_vocabulary=False)

    def _draw_sample(self, listing: Listing, takedowns: Takedowns) -> list[bytes]:
        corpus = self._config.corpus
        encoder = choose_encoder(corpus)
        fields = encoder.fields(corpus)
        masker = Masker.of(fields, self._skeleton.spec.special_texts, as_text=True)

        def prepare(batch: Batch) -> Batch:
            return masker.without_markers(masker(takedowns.drop_from(batch)))

        units = divide(listing.require_shards().shards, corpus)
        train = self._config.train
        sample = plan_sample(units, fields, megabytes=train.sample_mb, seed=train.seed, prepare=prepare)
        return [text.encode() for batch in sample.batches() for text in encoder.training_texts(batch, corpus)]

    def _train(self, sample: list[bytes]) -> Json:
        """Train in a process of its own, which can be stopped at once and gives its memory back."""
        log.info("training %s entries on a sample of %s", f"{self._size:,}", size(sum(map(len, sample))))
        train = partial(learn, self._skeleton.spec, self._layout, self._size, sample)
        fork = Scanner.of(self._storage, self._config).fork
        with Pool() as pool, Progress("training", None) as progress:
            ((_, outcome),) = pool.run(train, [Call("the vocabulary", ())], progress, size=1, fork=fork)
        if isinstance(outcome, BaseException):
            raise outcome
        tokenizer: Json = outcome
        return tokenizer
