"""`train`: learn a vocabulary, and tokenize nothing."""

from pipeline.checks import check
from pipeline.config import Config
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing import list_corpus
from pipeline.errors import ConfigError
from pipeline.progress import log
from pipeline.stages.results import TrainResult
from pipeline.store.output import Output
from pipeline.store.storage import write
from pipeline.tokenizing.job import read_published
from pipeline.tokenizing.tokenizer import load_tokenizer, require_valid
from pipeline.tokenizing.vocabulary import Vocabulary


def train(config: Config) -> TrainResult:
    """Train into `output.dir/tokenizer`, unless the output has that vocabulary already."""
    check(config)
    skeleton = load_tokenizer(config, for_run=True)
    if not skeleton.awaits_vocabulary:
        raise ConfigError(
            "There is nothing to train.",
            "Choose a preset, or give a config without a vocabulary and tokenizer.vocabulary=train.",
        )
    require_valid(skeleton, config.validate)
    output, listing = Output(config.output.dir), list_corpus(config.corpus).require_shards()
    blocklist = Blocklist.read(config.corpus.blocklist)
    output.claim()
    with output.storage.exclusive(), output.storage.working():
        _, published = read_published(output, rebuild=False)
        vocabulary = Vocabulary(skeleton, config, output.storage, published)
        trained = vocabulary.stored() is None
        spec, place = vocabulary.valid(listing, blocklist).spec, "tokenizer"
        if published is None:
            for name, content in spec.export().items():
                write(output.storage, f"tokenizer/{name}", content)
        elif published.manifest.tokenizer.training != vocabulary.settings:
            place = vocabulary.path
            log.warning("tokenizer/ stays that of the published rows until a run with output.rebuild=true")
    return TrainResult(tokenizer=f"{output.root}/{place}", entries=len(spec.vocab), trained=trained)
