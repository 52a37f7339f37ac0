"""`plan`: say what a run would do. Writes nothing."""

from pipeline.config import Config, check
from pipeline.corpus.listing import list_corpus
from pipeline.corpus.units import Unit, divide
from pipeline.errors import RefusedError
from pipeline.stages.build import Baseline, Build, log_listing
from pipeline.stages.results import PlanResult
from pipeline.stages.train import Vocabulary
from pipeline.stages.validate import load_tokenizer, require_valid
from pipeline.store.output import Output


def plan(config: Config) -> PlanResult:
    check(config)
    output = Output(config.output.dir)
    output.is_claimed()
    subject = load_tokenizer(config, for_run=True)
    validation = require_valid(subject)
    baseline, listing = Baseline(output, config), list_corpus(config.corpus)
    log_listing(listing)
    vocabulary = Vocabulary(subject, output, baseline.manifest) if subject.awaits_vocabulary else None
    trains = vocabulary is not None and vocabulary.stored() is None
    made: dict[Unit, str] = {}
    refused = None
    try:
        if vocabulary and trains:
            vocabulary.refuse_retraining()
        else:
            build = Build(baseline, baseline.complete(subject, validation, listing), listing)
            made = build.inventory().made(build.units)
            build.refuse_other_recipe()
        baseline.refuse_losses(listing)
    except RefusedError as error:
        refused = str(error)
    to_do = [unit for unit in divide(listing.shards, config.corpus) if unit not in made]
    difference = baseline.difference(listing)
    return PlanResult(
        output=output.root,
        snapshot=baseline.state.current,
        changes=difference.counts(),
        added=difference.added,
        changed=difference.changed,
        removed=difference.removed,
        units_to_do=len(to_do),
        units_reused=len(made),
        bytes_to_do=sum(unit.size for unit in to_do),
        trains=trains,
        passed_over={reason: len(paths) for reason, paths in listing.passed_over.items()},
        refused=refused,
    )
