"""The command `train`: make the tokenizer that a run would make, and save it without tokenizing anything.

The result goes to `tokenizer/` in the output. Once a run has published rows, that folder belongs to them, and `train`
leaves it alone.
"""

import msgspec

from pipeline.build.job import read_published
from pipeline.build.pending_ledger import PendingLedger, TakedownRequest
from pipeline.build.tokenizer import learns_from_corpus, load_tokenizer, require_valid
from pipeline.build.vocabulary import Vocabulary
from pipeline.commands.results import TrainResult
from pipeline.config import Config
from pipeline.config.checks import check
from pipeline.errors import ConfigError, RefusedError
from pipeline.output.output import Output
from pipeline.progress import log
from pipeline.read.listing.files import list_corpus
from pipeline.storage.storage import Storage, write
from pipeline.tokenizer.export import export_tokenizer
from pipeline.tokenizer.files import TOKENIZER
from pipeline.tokenizer.spec import Spec
from pipeline.validation import Subject

_FOLDER = "tokenizer"


def train(config: Config) -> TrainResult:
    """Train, borrow or extend a vocabulary into `output.dir/tokenizer`, unless the output has it already."""
    check(config)
    subject = load_tokenizer(config, for_run=True)
    learns = learns_from_corpus(subject, config)
    has_work = learns or config.train.add_tokens or config.tokenizer.vocabulary
    # A tokenizer that cannot be read goes on to `require_valid`, which says what is wrong with it.
    if not has_work and subject.spec.is_readable:
        raise _nothing_to_train_error(subject.spec)
    require_valid(subject, config.validate)
    output = Output(config.output.dir)
    return _learn(subject, config, output) if learns else _save_without_corpus(subject.spec, config, output)


def _nothing_to_train_error(spec: Spec) -> ConfigError:
    if spec.has_vocabulary:
        return ConfigError(
            f"There is nothing to train, since {spec.files.origin} has a vocabulary.",
            "To add to it, give train.add_tokens or train.extend. For a new one, choose a preset.",
        )
    return ConfigError(
        f"{spec.files.origin} has no vocabulary, and no key says where to get one.",
        "Add tokenizer.vocabulary=train to learn one from the corpus, or tokenizer.vocabulary=PATH to borrow one.",
    )


def _learn(subject: Subject, config: Config, output: Output) -> TrainResult:
    """Learn a vocabulary from the corpus, or load the one that the output has stored for these settings.

    It is written to `tokenizer/` only if the output has no rows yet. If the rows were made with other settings, the
    result points to the place where the new vocabulary is stored.
    """
    listing = list_corpus(config.corpus).require_shards()
    request = TakedownRequest.of(config)
    output.claim()
    with output.storage.exclusive(), output.storage.working():
        _, published = read_published(output, rebuild=False)
        ledger = PendingLedger(output, request, published.manifest if published else None)
        vocabulary = Vocabulary(subject, config, output.storage, published)
        is_new = vocabulary.stored() is None
        spec = vocabulary.load_or_train(listing, ledger.takedowns).spec
        path = _FOLDER
        if published is None:
            _write_tokenizer(output.storage, spec)
        elif published.manifest.tokenizer.training != vocabulary.settings:
            path = vocabulary.path
            log.warning("tokenizer/ stays that of the published rows until a run with output.rebuild=true")

    result = _result(spec, f"{output.root}/{path}", is_new=is_new)
    if held_out := vocabulary.held_out:
        return msgspec.structs.replace(
            result,
            held_out_bytes=held_out.text_bytes,
            tokens_before=held_out.tokens_before,
            tokens_after=held_out.tokens_after,
        )
    return result


def _save_without_corpus(spec: Spec, config: Config, output: Output) -> TrainResult:
    """Save a tokenizer that has only borrowed a vocabulary, or got the tokens of `train.add_tokens`."""
    output.claim()
    with output.storage.exclusive(), output.storage.working():
        _, published = read_published(output, rebuild=False)
        saved = output.storage.read(f"{_FOLDER}/{TOKENIZER}")
        # The tokenizer is new if the output has none, or another one.
        if published:
            is_new = published.manifest.recipe.tokenizer != spec.digest
        else:
            is_new = saved != export_tokenizer(spec)[TOKENIZER]

        if is_new and published:
            raise RefusedError(
                f"{output.root} has rows that were made with another tokenizer.",
                "Use another output.dir, or replace every row: give these keys and output.rebuild=true to `run`.",
            )
        if is_new and saved and not config.output.rebuild:
            raise RefusedError(
                f"{output.root}/{_FOLDER} holds another tokenizer, which a model may be using.",
                "Use another output.dir, or replace it with output.rebuild=true.",
            )
        if not published:
            _write_tokenizer(output.storage, spec)
    return _result(spec, f"{output.root}/{_FOLDER}", is_new=is_new)


def _write_tokenizer(storage: Storage, spec: Spec) -> None:
    files = {f"{_FOLDER}/{name}": content for name, content in export_tokenizer(spec).items()}
    storage.delete(storage.files(_FOLDER).keys() - files.keys())  # such as the new_tokens.json of another tokenizer
    for path, content in files.items():
        write(storage, path, content)


def _result(spec: Spec, location: str, *, is_new: bool) -> TrainResult:
    new_tokens = len(spec.files.new_tokens)
    return TrainResult(tokenizer=location, entries=len(spec.vocab), trained=is_new, new_tokens=new_tokens)
