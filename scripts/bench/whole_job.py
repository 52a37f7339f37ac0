"""The measurement of the whole job of the pretraining guide: tokenize, and then pack with every filter."""

from harness import Bench, report, report_ratio
from selecting import write_test_set
from timing import Contender, race, time_once

_TOKENIZER = "qwen2"
_FILTERS = ["select.quality=[gopher,repetition,fineweb]", "select.dedup=near", "select.validation_fraction=0.01"]


def whole_job(bench: Bench) -> None:
    """Compare each step of the job with a plain run."""
    keys = [f"output.dir={bench.out}", *_FILTERS, f"select.benchmarks={write_test_set(bench)}"]
    contenders = [
        bench.ours(bench.long_prose, "corpus.mask=[email,ip,phone,card]", tokenizer=_TOKENIZER),
        # This leaves a new output, so the first pack finds no signatures, and the second finds those of the first.
        bench.ours(bench.long_prose, tokenizer=_TOKENIZER),
        bench.derived("pack", *keys),
        bench.derived("pack", *keys, "select.thresholds.min_words=60"),
        bench.derived("pack", f"output.dir={bench.out}"),
    ]
    _compile_kernels(contenders[1:3])
    masked, run, filtered, again, plain = race(contenders, bench.rounds)
    report("seconds of a run, Qwen 2", run.seconds, "", run)
    report_ratio("a run with all masking / a run", masked, run, "")
    report_ratio("a pack with every filter / a run", filtered, run, "<= 2.5")
    report_ratio("the same with another threshold / a run", again, run, "<= 1.2")
    report_ratio("a pack without filters / a run", plain, run, "")
    report("the largest process of those packs, in MB", max(filtered.megabytes, again.megabytes), "<= 400")


def _compile_kernels(run_and_pack: list[Contender]) -> None:
    """Do the job once without timing it, since the first after an installation also fills Numba's cache."""
    for contender in run_and_pack:
        contender.prepare()
        time_once(contender.command)
