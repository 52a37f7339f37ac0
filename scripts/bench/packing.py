"""The measurements of packing."""

from harness import GPT2, TOKENMILL, Bench, report
from timing import Contender, race, time_once

# Three sources of one output, by the last digit of a shard's name.
_SOURCES = {"a": "0123", "b": "456", "c": "789"}


def _mix(bench: Bench, *keys: str) -> Contender:
    sources = [
        f"mix.sources.{name}.{key}"
        for name, digits in _SOURCES.items()
        for key in (f"dir={bench.out}", f"include=[{','.join(f'*{digit}.jsonl.gz' for digit in digits)}]")
    ]
    return bench.derived("pack", *sources, *keys)


def mix(bench: Bench) -> None:
    markers = "pack.fim_tokens=[<|im_start|>,<|im_end|>,<|endoftext|>]"  # Qwen 2 has none of its own
    infilled = _mix(bench, "pack.strategy=best_fit", "pack.fim_rate=0.5", markers)
    run, packed, rearranged = race(
        [bench.ours(bench.prose / "prose", repo="qwen2"), _mix(bench), infilled], bench.rounds
    )
    report("packing a mix of three / tokenizing", packed.seconds / run.seconds, "<= 0.5", packed, run)
    report("the largest process, in MB", packed.megabytes, "<= 500")
    report("the same with fill-in-the-middle at 0.5", rearranged.seconds / run.seconds, "<= 1.0", rearranged, run)


def mix_scale(bench: Bench) -> None:
    time_once(bench.ours(bench.prose / "short", repo="qwen2").command)
    passes = [f"mix.sources.{name}.epochs=10" for name in _SOURCES]
    once, tenfold = race([_mix(bench), _mix(bench, *passes, "mix.max_epochs=10")], bench.rounds)
    report("time to pack ten times the documents", tenfold.seconds / once.seconds, "<= 11", once, tenfold)
    report("the largest process, in MB", tenfold.megabytes, "<= 500")


def show(bench: Bench) -> None:
    for repo in (GPT2, "qwen2"):
        bench.clear()
        time_once(bench.ours(bench.prose / "prose", repo=repo).command)
        time_once(bench.derived("pack", f"output.dir={bench.out}").command)
        words = [*TOKENMILL, "show", f"pack.dir={bench.work / 'pack'}", "show.index=70000"]
        (shown,) = race([Contender(words, lambda: None)], bench.rounds)
        report(f"seconds to show a packed row, {repo}", shown.seconds, "<= 2", shown)
