"""Train or extend a vocabulary once, and keep it in the output for every later run.

A vocabulary that was trained again on a grown corpus would give other ids, and so change every row. So it is stored
under a hash of its training settings, in `vocabularies/`, and the corpus is not among those settings. A run takes it
from the published snapshot or from that file, and trains only if neither has it:

1. Plan a sample of the corpus, without the takedowns and the lines of `corpus.drop_lines`, with personal data masked.
2. Stream the sample into one of the methods of `learning.py`, in a process of its own.
3. Store the result, unless another process has stored one meanwhile. Then use what is stored.
"""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import msgspec

from pipeline.build.learning import OWN_SPLIT, Learned, Method, choose_method
from pipeline.build.takedowns import Takedowns
from pipeline.build.tokenizer import ValidTokenizer, require_valid
from pipeline.config import Config, CorpusConfig
from pipeline.encode import choose_encoder
from pipeline.errors import DamagedError
from pipeline.execution.pool import Call, Pool
from pipeline.execution.scan import Scanner
from pipeline.output import legacy
from pipeline.output.recipe import Setting, differences, digest, recipe_refusal
from pipeline.output.snapshot import Snapshot
from pipeline.progress import Progress, advance, log, size
from pipeline.read.batch import Batch
from pipeline.read.listing.files import Listing
from pipeline.read.masking import Masker
from pipeline.read.menus import drop_lines
from pipeline.read.training_sample import Sample, plan_sample
from pipeline.read.units import divide
from pipeline.storage.sealed import decode_or_none, seal
from pipeline.storage.storage import Storage
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.library import try_encode
from pipeline.tokenizer.spec import Spec
from pipeline.validation import Subject
from pipeline.version import FORMAT_VERSION

VOCABULARIES = "vocabularies"


class _VocabularyFile(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    settings: dict[str, Setting]
    tokenizer: dict[str, Any]


class HeldOutTokens(msgspec.Struct, frozen=True):
    """What an extension does to text of the corpus that it was not learned from."""

    text_bytes: int
    tokens_before: int
    tokens_after: int

    def __str__(self) -> str:
        share = self.tokens_after / max(1, self.tokens_before)
        return (
            f"{size(self.text_bytes)} of held-out text took {self.tokens_before:,} tokens before, "
            f"and takes {self.tokens_after:,} after ({share:.1%})"
        )


class Vocabulary:
    """The vocabulary that a config asks for. `subject` is the skeleton that awaits it, or the tokenizer to extend."""

    def __init__(self, subject: Subject, config: Config, storage: Storage, published: Snapshot | None) -> None:
        self._subject = subject
        self._config = config
        self._storage = storage
        self._published = published
        self._method = choose_method(subject.spec, config)
        self._sample_mb = float(config.train.sample_mb or self._method.default_sample_mb)
        self.settings = self._prefer_earlier_release(self._asked_settings())
        self.path = _path_of(self.settings)
        # Set by `load_or_train`, if it learns an extension.
        self.held_out: HeldOutTokens | None = None

    def load_or_train(self, listing: Listing, takedowns: Takedowns) -> ValidTokenizer:
        """Return the validated tokenizer with this vocabulary, which is trained if the output does not have it."""
        # The result is stored only if the file is still at this version. Usually there is no file yet, but there can be
        # a damaged one, which `output.rebuild` allows us to replace.
        _, version = self._storage.read_versioned(self.path) or (None, None)
        subject = self.stored()
        if subject is None:
            self.refuse_retraining()
            learned = self._learn(self._plan_sample(listing, takedowns))
            subject = self._with_vocabulary(learned.tokenizer)
            # Shares that start together may each train. The first to store its result decides for all.
            content = seal(_VocabularyFile(settings=self.settings, tokenizer=learned.tokenizer), indented=False)
            if not self._storage.swap(self.path, content, version):
                subject = self.stored() or subject
            self._report(subject.spec, learned.held_out)
        return ValidTokenizer(subject.spec, require_valid(subject, self._config.validate), self.settings)

    def stored(self) -> Subject | None:
        """Return the trained tokenizer if the output has it: in the published snapshot, or else in its own file."""
        published = self._published
        is_in_use = self._is_published(self.settings)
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
        origin = self._subject.spec.files.origin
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

    def _asked_settings(self) -> dict[str, Setting]:
        train = self._config.train
        settings = self._method.settings | {"train.sample_mb": self._sample_mb, "train.seed": train.seed}
        if self._config.corpus.mask:
            settings["corpus.mask"] = sorted(self._config.corpus.mask)
        if self._config.corpus.drop_lines:
            settings["corpus.drop_lines"] = self._config.corpus.drop_lines
        if train.balance_by:
            settings["train.balance_by"] = train.balance_by
        return settings

    def _prefer_earlier_release(self, settings: dict[str, Setting]) -> dict[str, Setting]:
        """Return what an earlier release stored for the same command if the output has that vocabulary, or `settings`.

        Those releases had other defaults, knew only GPT-2's split, and could not extend.
        """
        train = self._config.train
        asks_for_new_split = train.split is not None and settings.get("train.split") not in ("gpt2", OWN_SPLIT)
        if train.extend or asks_for_new_split or self._is_published(settings):
            return settings
        earlier = legacy.training_settings(settings, train.sample_mb)
        is_stored = _path_of(earlier) in self._storage.files(VOCABULARIES)
        return earlier if is_stored or self._is_published(earlier) else settings

    def _is_published(self, settings: dict[str, Setting]) -> bool:
        return self._published is not None and self._published.manifest.tokenizer.training == settings

    def _with_vocabulary(self, tokenizer: Json) -> Subject:
        return replace(self._subject, spec=self._method.spec_of(tokenizer), awaits_vocabulary=False)

    def _plan_sample(self, listing: Listing, takedowns: Takedowns) -> Sample:
        corpus = self._config.corpus
        fields = choose_encoder(corpus).fields(corpus)
        masker = Masker.of(fields, self._subject.spec.special_texts, as_text=True)
        return plan_sample(
            divide(listing.require_shards().shards, corpus),
            fields,
            megabytes=self._sample_mb,
            seed=self._config.train.seed,
            balance_by=self._config.train.balance_by,
            prepare=partial(_drop_and_mask, takedowns, masker),
        )

    def _learn(self, sample: Sample) -> Learned:
        """Learn in a process of its own, which can be stopped at once and gives its memory back."""
        sizes = (size(sample.text_bytes), size(sample.corpus_bytes))
        log.info("training %s on a sample of %s, from %s of text", self._method.task, *sizes)
        learn = partial(_learn_from, sample, self._method, self._config.corpus)
        call = Call("the vocabulary", (), cost=sample.stored_bytes)
        fork = Scanner.of(self._storage, self._config).fork
        with Pool() as pool, Progress("training", call.cost) as progress:
            ((_, outcome),) = pool.run(learn, [call], progress, size=1, fork=fork)
        if isinstance(outcome, BaseException):
            raise outcome
        learned: Learned = outcome
        return learned

    def _report(self, learned: Spec, held_out: list[str]) -> None:
        self._method.warn(learned)
        if held_out:
            self.held_out = HeldOutTokens(
                text_bytes=sum(len(text.encode()) for text in held_out),
                tokens_before=_count_tokens(self._subject.spec, held_out),
                tokens_after=_count_tokens(learned, held_out),
            )
            log.info("%s", self.held_out)


def _path_of(settings: dict[str, Setting]) -> str:
    return f"{VOCABULARIES}/{digest(settings)}.json"


def _drop_and_mask(takedowns: Takedowns, masker: Masker, batch: Batch) -> Batch:
    batch = drop_lines(takedowns.drop_from(batch), masker.fields.corpus)
    return masker.without_markers(masker(batch))


def _learn_from(sample: Sample, method: Method, corpus: CorpusConfig) -> Learned:
    encoder = choose_encoder(corpus)
    texts = chain.from_iterable(encoder.training_texts(batch, corpus) for batch in sample.batches(advance))
    return method.learn(texts, sample.text_bytes)


def _count_tokens(spec: Spec, texts: list[str]) -> int:
    return sum(len(try_encode(spec.compiled, text, as_text=True)) for text in texts)
