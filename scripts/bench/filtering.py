"""Measurements of the quality and domain filters, of masking personal data, and of export formats and stages."""

import json

from harness import Bench, report, text_bytes_of
from timing import race

_ALL_QUALITY_RULES = "select.quality=[gopher,repetition,fineweb]"


def quality(bench: Bench) -> None:
    """Compare all the quality rules with datatrove's, which get one round on a sample because they are slow.

    An output stores the measures of its documents, so a second `select` is timed as well.
    """
    sample, sample_bytes = bench.prose_sample(documents_per_shard=400)
    # The rival clears `bench.out`, so our output has to lie elsewhere.
    output = bench.work / "tokens"
    bench.tokenize(bench.long_prose, f"output.dir={output}")
    contenders = [
        bench.cold_select(output, _ALL_QUALITY_RULES),
        bench.derived("select", f"output.dir={output}", _ALL_QUALITY_RULES),
    ]
    cold, warm = race(contenders, bench.rounds)
    rivals = [
        bench.rival("filters_of_datatrove", sample, python=bench.oracle_python),
        bench.rival("filters_of_datatrove", None, python=bench.oracle_python),
    ]
    theirs, their_start = race(rivals, rounds=1)
    our_rate = text_bytes_of(output) / cold.seconds
    their_rate = sample_bytes / (theirs.seconds - their_start.seconds)
    report("throughput of all quality rules / datatrove's", our_rate / their_rate, ">= 30", cold, theirs, their_start)
    report("time with the measures stored / without", warm.seconds / cold.seconds, "", warm, cold)
    report("the largest process, in MB", cold.megabytes, "<= 500")


def domains(bench: Bench) -> None:
    """Measure the memory for a hosts file of five million domains, which blocks about half of the pages."""
    hosts_file = bench.work / "domains.txt"
    with hosts_file.open("w") as file:
        for number in range(5_000_000):
            file.write(f"0.0.0.0 host-{number}.example.com\n")
    pages = bench.work / "pages.jsonl"
    with pages.open("w") as file:
        for number in range(200_000):
            # The hosts go up to 9.8 million, so the first half of them are on the list.
            page = {"text": "A page.", "url": f"https://www.host-{49 * number}.example.com/{number}"}
            file.write(json.dumps(page) + "\n")

    bench.tokenize(pages, "corpus.keep_fields=url")
    select = bench.derived("select", f"output.dir={bench.out}", f"select.blocked_domains={hosts_file}")
    (timing,) = race([select], rounds=1)
    report("MB with five million domains", timing.megabytes, "<= 500", timing)


def masking(bench: Bench) -> None:
    """Measure what masking every kind of personal data adds to a run."""
    corpora = {"prose": bench.long_prose}
    if bench.gzip_corpus.exists():
        corpora["manuals and code"] = bench.gzip_corpus
    for name, corpus in corpora.items():
        contenders = [bench.ours(corpus, "corpus.mask=[email,ip,phone,card]"), bench.ours(corpus)]
        masked, plain = race(contenders, bench.rounds)
        report(f"time with masking / without, {name}", masked.seconds / plain.seconds, "<= 1.15", masked, plain)


def exports(bench: Bench) -> None:
    """Check that no export format is slower than Megatron's, and that stages are no slower than one mix."""
    bench.tokenize(bench.long_prose)
    formats = ["megatron", "nanotron", "olmo", "llmc"]
    keys = [f"output.dir={bench.out}", "export.shuffle=true"]
    contenders = [bench.derived("export", *keys, f"export.format={name}") for name in formats]
    timings = dict(zip(formats, race(contenders, bench.rounds), strict=True))
    megatron = timings.pop("megatron")
    for name, timing in timings.items():
        ratio = timing.seconds / megatron.seconds
        report(f"time of a shuffled export, {name} / megatron", ratio, "<= 1.0", timing, megatron)

    source = f"mix.sources.all.dir={bench.out}"
    two_stages = []
    for stage in ("a", "b"):
        two_stages += [f"mix.stages.{stage}.tokens=50M", f"mix.stages.{stage}.weights.all=1"]
    one_mix = ["mix.sources.all.weight=1", "mix.tokens=100M"]
    contenders = [bench.derived("pack", source, *two_stages), bench.derived("pack", source, *one_mix)]
    staged, mixed = race(contenders, bench.rounds)
    report("time of two stages / one mix of their size", staged.seconds / mixed.seconds, "<= 1.0", staged, mixed)
