"""Load the candidates, and measure each of them on the sample.

A candidate need only load. It is not validated as for a run, since a defect such as a missing EOS says nothing about
how well it cuts text, and can be corrected once it is chosen.

Most of the time goes into compiling the tokenizers. So each worker process takes one candidate at a time, and encodes
the entire sample with it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline import arrays
from pipeline.build.tokenizer import load_tokenizer
from pipeline.commands.comparing.examples import choose_lines, pieces_of
from pipeline.commands.comparing.sample import GROUP_COLUMN, LabelledSample, draw_sample
from pipeline.config import Config, TokenizerConfig, TrainConfig, ValidateConfig
from pipeline.encode import choose_encoder
from pipeline.encode.encoder import Encoder, EncoderOptions
from pipeline.errors import TokenizerError, TokenmillError, plural
from pipeline.execution.cpus import worker_count
from pipeline.execution.pool import Call, Pool
from pipeline.progress import Progress, log
from pipeline.report.compared import Compared, Example, Group
from pipeline.stats.counter import TokenCounter, UnitCounter
from pipeline.stats.counts import Counts
from pipeline.stats.sources import ratio
from pipeline.stats.spot_checks import DisagreementError, SpotChecker
from pipeline.stats.summary import summarize
from pipeline.stats.tally import Tally
from pipeline.tokenizer.engines.choice import Engines, choose_engines
from pipeline.tokenizer.files import Files
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.token_text import TokenText
from pipeline.validation import check_tokenizer


def compare_candidates(config: Config) -> list[Compared]:
    """Return the figures of each of `compare.tokenizers`, in their order."""
    names = list(dict.fromkeys(config.compare.tokenizers))
    files_by_name = {name: _read_candidate(name, config) for name in names}
    sample, documents = draw_sample(config)
    measure = partial(_measure, config, files_by_name, sample, choose_lines(documents))

    results = {}
    calls = [Call(name, (name,), cost=1) for name in names]
    with Pool() as pool, Progress("comparing", len(calls)) as progress:
        workers = worker_count(config.workers)
        for call, outcome in pool.run(measure, calls, progress, size=workers, fork=not config.corpus.is_remote):
            if isinstance(outcome, BaseException):
                raise outcome
            results[call.name] = outcome
    candidates: list[Compared] = [results[name] for name in names]
    _warn_of_unequal_documents(candidates)
    return candidates


@contextmanager
def _naming_the_candidate(name: str) -> Iterator[None]:
    """Say in an error which candidate it is about, and keep its remedy from naming keys that do not apply to one."""
    rewordings = {
        "tokenizer.path": "compare.tokenizers",
        "tokenizer.revision, ": "",
        f"Write tokenizer={name}.": f"Run `tokenmill train tokenizer={name}` on your corpus, and name OUT/tokenizer.",
    }
    try:
        yield
    except TokenmillError as error:
        remedy = error.remedy
        for for_a_run, for_a_candidate in rewordings.items():
            remedy = remedy.replace(for_a_run, for_a_candidate)
        raise type(error)(f"The candidate {name} cannot be used. {error.message}", remedy) from None


def _read_candidate(name: str, config: Config) -> Files:
    """Return a candidate's files, or raise if they show that it cannot encode. This compiles nothing."""
    # The keys that are about one tokenizer, and that a config file may have for its runs, do not apply.
    its_config = replace(config, tokenizer=TokenizerConfig(path=name), train=TrainConfig())
    with _naming_the_candidate(name):
        subject = load_tokenizer(its_config, for_run=True)
        spec = subject.spec
        if spec.is_readable and spec.has_vocabulary:
            return spec.files
        has_only_settings = spec.is_readable and not spec.files.unconverted_vocabularies
        if has_only_settings:
            raise TokenizerError("It has no vocabulary.", "Learn one with `tokenmill train`, and name OUT/tokenizer.")
        # A file is faulty, or the vocabulary is in a form that must be converted. Validation has the words for both.
        first_error = check_tokenizer(subject, ValidateConfig()).findings[0]
        raise TokenizerError(first_error.message, first_error.remedy)


def _measure(
    config: Config, files_by_name: dict[str, Files], sample: LabelledSample, lines: dict[str, str], name: str
) -> Compared:
    """Encode and count the sample with one candidate. This runs in a worker process."""
    with _naming_the_candidate(name):
        spec = Spec.merge(files_by_name[name])
        if spec.load_error:
            raise TokenizerError(
                f"`tokenizers` does not load it: {spec.load_error[:300]}",
                "Check it with `tokenmill validate`, or take it out of compare.tokenizers.",
            )
        encoder = choose_encoder(config.corpus)(spec, EncoderOptions(config.corpus, config.encode, config.chat))
        engines = choose_engines(spec, replace(config.encode, special_tokens=encoder.special_tokens))
        try:
            counts, whitespace_by_group = _count(config, spec, encoder, engines, sample)
        except DisagreementError:
            engines.fall_back("the engines disagreed on a sampled document")
            counts, whitespace_by_group = _count(config, spec, encoder, engines, sample)
        ids_of_lines = engines.reference.encode(arrays.strings(list(lines.values())))

    tally = Tally(spec.size)
    tally.add(counts)
    stats = summarize(tally, spec, config.encode.special_tokens, config.corpus.id_field, previous=None, delivery=None)
    compared = Compared.of(stats, dir=name, snapshot=None, tokenizer=spec.files.origin)
    compared.sample_bytes = sample.sample_bytes
    compared.corpus_bytes = sample.corpus_bytes
    compared.groups = _groups(counts, whitespace_by_group, sample)
    for index, (title, text) in enumerate(lines.items()):
        compared.examples.append(Example(title, text, pieces_of(ids_of_lines[index].tolist(), spec)))
    return compared


def _count(
    config: Config, spec: Spec, encoder: Encoder, engines: Engines, sample: LabelledSample
) -> tuple[Counts, list[int]]:
    """Return what a run would count for the sample, and the whitespace tokens of each group, which a run does not."""
    fields = encoder.fields(replace(config.corpus, keep_fields=[]))
    token_counter = TokenCounter(spec, encoder.framing, config.encode.special_tokens)
    checker = SpotChecker(spec, engines, replace(config.encode, special_tokens=encoder.special_tokens))
    counter = UnitCounter(spec, fields, token_counter, checker)
    is_whitespace_id = np.zeros(spec.size, bool)
    is_whitespace_id[list(TokenText.of_spec(spec).whitespace)] = True

    whitespace_by_group = np.zeros(len(sample.group_names), np.int64)
    for sampled_batch in sample.batches:
        batch, framed = encoder.encode(sampled_batch, engines.active, spec.dtype())
        counter.add(batch, framed)
        rows_of_whitespace = framed.ids.owners(np.flatnonzero(is_whitespace_id[framed.ids.values]))
        np.add.at(whitespace_by_group, sample.groups_of(batch)[rows_of_whitespace], 1)
    return counter.finish(), whitespace_by_group.tolist()


def _groups(counts: Counts, whitespace_by_group: list[int], sample: LabelledSample) -> list[Group]:
    counts_by_number = counts.groups.get(GROUP_COLUMN) or {}
    groups = []
    for number, name in enumerate(sample.group_names):
        its_counts = counts_by_number.get(str(number))
        if its_counts is None:  # the chat template has rejected all of its conversations
            continue
        group = Group.of(name, its_counts)
        group.tokens_per_word = ratio(group.tokens, sample.words_by_group[number])
        group.whitespace_share = ratio(whitespace_by_group[number], group.tokens)
        groups.append(group)
    return groups


def _warn_of_unequal_documents(candidates: list[Compared]) -> None:
    """A chat template may reject conversations that another takes. Those then cost it no tokens."""
    most_documents = max(candidate.documents for candidate in candidates)
    for candidate in candidates:
        if missing := most_documents - candidate.documents:
            count = plural(missing, "more document")
            log.warning("%s rejects %s than another candidate, so its counts are too low.", candidate.dir, count)
