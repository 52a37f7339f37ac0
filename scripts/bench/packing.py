"""Measurements of `tokenmill pack`, and of looking up a packed row."""

from harness import GPT2, TOKENMILL, Bench, report
from timing import Contender, race, time_once

# One output serves as three sources of a mix. Each takes the shards whose names end in one of its digits.
_LAST_DIGITS = {"a": "0123", "b": "456", "c": "789"}


def mix(bench: Bench) -> None:
    """Compare packing a mix with tokenizing the same text, without and with fill-in-the-middle."""
    # Qwen 2 has no markers for fill-in-the-middle, so three other special tokens stand in.
    fim_keys = [
        "pack.strategy=best_fit",
        "pack.fim_rate=0.5",
        "pack.fim_tokens=[<|im_start|>,<|im_end|>,<|endoftext|>]",
    ]
    contenders = [bench.ours(bench.long_prose, tokenizer="qwen2"), _pack_mix(bench), _pack_mix(bench, *fim_keys)]
    run, packed, with_fim = race(contenders, bench.rounds)
    report("packing a mix of three / tokenizing", packed.seconds / run.seconds, "<= 0.5", packed, run)
    report("the largest process, in MB", packed.megabytes, "<= 500")
    report("the same with fill-in-the-middle at 0.5", with_fim.seconds / run.seconds, "<= 1.0", with_fim, run)


def mix_scale(bench: Bench) -> None:
    """Check that packing ten passes over many short documents takes about ten times as long as one."""
    bench.tokenize(bench.short_prose, tokenizer="qwen2")
    ten_passes = [f"mix.sources.{name}.epochs=10" for name in _LAST_DIGITS]
    once, tenfold = race([_pack_mix(bench), _pack_mix(bench, *ten_passes, "mix.max_epochs=10")], bench.rounds)
    report("time to pack ten times the documents", tenfold.seconds / once.seconds, "<= 11", once, tenfold)
    report("the largest process, in MB", tenfold.megabytes, "<= 500")


def show(bench: Bench) -> None:
    """Time `tokenmill show` for one row deep inside a pack."""
    for tokenizer in (GPT2, "qwen2"):
        bench.clear_output()
        bench.tokenize(bench.long_prose, tokenizer=tokenizer)
        time_once(bench.derived("pack", f"output.dir={bench.out}").command)
        show_row = Contender([*TOKENMILL, "show", f"pack.dir={bench.work / 'pack'}", "show.index=70000"])
        (shown,) = race([show_row], bench.rounds)
        report(f"seconds to show a packed row, {tokenizer}", shown.seconds, "<= 2", shown)


def _pack_mix(bench: Bench, *keys: str) -> Contender:
    source_keys = []
    for name, digits in _LAST_DIGITS.items():
        patterns = ",".join(f"*{digit}.jsonl.gz" for digit in digits)
        source_keys += [f"mix.sources.{name}.dir={bench.out}", f"mix.sources.{name}.include=[{patterns}]"]
    return bench.derived("pack", *source_keys, *keys)
