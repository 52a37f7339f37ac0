"""`train`: learn a vocabulary once, and keep it in the output for every later run."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from pipeline.config import Config, check
from pipeline.corpus.listing import Listing, list_corpus
from pipeline.corpus.sampling import draw_sample
from pipeline.corpus.units import divide
from pipeline.errors import ConfigError, RefusedError
from pipeline.executors.local import can_fork
from pipeline.executors.pool import Call, Pool
from pipeline.progress import Progress, log, size
from pipeline.rules import Subject
from pipeline.stages.results import TrainResult
from pipeline.stages.validate import load_tokenizer, require_valid
from pipeline.store.manifest import Manifest
from pipeline.store.output import Output
from pipeline.store.recipe import differences, digest
from pipeline.store.storage import write
from pipeline.tokenizer.assemble import DEFAULT_SIZE, Layout, lay_out, with_vocabulary
from pipeline.tokenizer.files import TOKENIZER, Json
from pipeline.tokenizer.spec import COMPONENTS, Spec
from pipeline.tokenizer.training import learn
from pipeline.version import FORMAT_VERSION

_FOLDER = "vocabularies"


def train(config: Config) -> TrainResult:
    """Train into `output.dir/tokenizer`, unless the output has that vocabulary already."""
    check(config)
    skeleton = load_tokenizer(config, for_run=True)
    if not skeleton.awaits_vocabulary:
        raise ConfigError(
            "There is nothing to train.",
            "Choose a preset, or give a config without a vocabulary and tokenizer.vocabulary=train.",
        )
    require_valid(skeleton)
    output, listing = Output(config.output.dir), list_corpus(config.corpus).require_shards()
    output.claim()
    with output.storage.exclusive(), output.storage.working():
        published = output.manifest() if output.state().current else None
        vocabulary = Vocabulary(skeleton, output, published)
        trained = vocabulary.stored() is None
        subject = vocabulary.trained(listing)
        require_valid(subject)
        place = "tokenizer"
        if published is None:
            for name, content in subject.spec.export().items():
                write(output.storage, f"tokenizer/{name}", content)
        elif published.tokenizer.training != vocabulary.settings:
            place = vocabulary.path
            log.warning("tokenizer/ stays that of the published rows until a run with output.rebuild=true")
    return TrainResult(tokenizer=f"{output.root}/{place}", entries=len(subject.spec.vocab), trained=trained)


class Vocabulary:
    """The vocabulary that a config asks for. The corpus is not among its settings: it may change."""

    def __init__(self, skeleton: Subject, output: Output, published: Manifest | None) -> None:
        self._skeleton, self._output, self._published = skeleton, output, published
        options, spec = skeleton.config.train, skeleton.spec
        self._layout = lay_out(spec, options.vocab_size)
        self._size = self._layout.size or DEFAULT_SIZE
        self.settings: dict[str, Any] = {
            "tokenizer config": digest([list(self._layout.added.values()), [spec.stored.get(n) for n in COMPONENTS]]),
            "train.vocab_size": self._size,
            "train.sample_mb": float(options.sample_mb),
            "train.seed": options.seed,
        }
        self.path = f"{_FOLDER}/{digest(self.settings)}.json"

    def stored(self) -> Subject | None:
        """The trained tokenizer, if the output has it."""
        if data := self._output.storage.read(self.path):
            return self._complete(msgspec.json.decode(data)["tokenizer"])
        if self._published and self._published.tokenizer.training == self.settings:
            return self._complete(self._output.read_json(self._published.snapshot, f"tokenizer/{TOKENIZER}"))
        return None

    def _complete(self, tokenizer: Json) -> Subject:
        spec = with_vocabulary(self._skeleton.spec, tokenizer, self._skeleton.config.train.vocab_size)
        return replace(self._skeleton, spec=spec, awaits_vocabulary=False)

    def refuse_retraining(self) -> None:
        """Raise if training would replace a tokenizer that somebody may be using."""
        storage, origin = self._output.storage, self._skeleton.spec.files.origin
        if self._published:
            saved = (self._published.tokenizer.training or {}) | {"tokenizer": self._published.tokenizer.origin}
        elif storage.children("tokenizer") and (names := storage.children(_FOLDER)):
            saved = msgspec.json.decode(storage.read(f"{_FOLDER}/{names[0]}") or b"")["settings"] | {
                "tokenizer": origin
            }
        else:
            return
        if not self._skeleton.config.output.rebuild:
            raise recipe_refusal(self._output, differences(saved, self.settings | {"tokenizer": origin}))

    def trained(self, listing: Listing) -> Subject:
        if subject := self.stored():
            return subject
        self.refuse_retraining()
        config = self._skeleton.config
        sample = draw_sample(divide(listing.require_shards().shards, config.corpus), config.corpus, config.train)
        log.info("training %s entries on a sample of %s", f"{self._size:,}", size(sum(map(len, sample))))
        call = Call("the vocabulary", _learn, partial(tuple, [self._layout, self._size]))
        with (
            Pool((self._skeleton.spec, sample), 1, fork=can_fork(config)) as pool,
            Progress("training", None) as progress,
        ):
            ((_, tokenizer),) = pool.run([call], progress)
        if isinstance(tokenizer, BaseException):
            raise tokenizer
        frozen = {"format_version": FORMAT_VERSION, "settings": self.settings, "tokenizer": tokenizer}
        # Tasks that start together may each train. The first to store its result decides for all.
        self._output.storage.swap(self.path, msgspec.json.encode(frozen), None)
        return self.stored() or self._complete(tokenizer)


def _learn(context: tuple[Spec, list[bytes]], layout: Layout, entries: int, report: object) -> Json:
    return learn(context[0], layout, entries, context[1])


def recipe_refusal(output: Output, found: list[str]) -> RefusedError:
    return RefusedError(
        f"{output.root} was made with a different recipe:\n  " + "\n  ".join(found),
        "Restore these settings, use another output.dir, or replace every row with output.rebuild=true.",
    )
