"""The measurements of filters, masking, stages and export formats."""

import gzip
import json
import shutil
from itertools import islice

from harness import Bench, report
from timing import Contender, race, time_once

_ALL_SETS = "select.quality=[gopher,repetition,fineweb]"
_PEERS_DOCUMENTS = 400


def quality(bench: Bench) -> None:
    part = bench.work / "part"
    part.mkdir()
    size = 0
    for shard in sorted((bench.prose / "prose").iterdir())[:2]:
        with gzip.open(shard) as file:
            lines = list(islice(file, _PEERS_DOCUMENTS))
        size += sum(len(json.loads(line)["text"].encode()) for line in lines)
        (part / shard.name).write_bytes(gzip.compress(b"".join(lines)))
    tokens = bench.work / "tokens"
    time_once(bench.ours(bench.prose / "prose", f"output.dir={tokens}").command)
    selecting = bench.derived("select", f"output.dir={tokens}", _ALL_SETS)

    def from_cold() -> None:
        selecting.prepare()
        shutil.rmtree(tokens / "signatures", ignore_errors=True)

    theirs = bench.rival("filters_of_datatrove", part, python=bench.oracle_python)
    start = Contender([*theirs.command[:5]], theirs.prepare)
    cold, warm, peer, peers_start = race(
        [Contender(selecting.command, from_cold), selecting, theirs, start], bench.rounds
    )
    ours = json.loads((tokens / "stats.json").read_text())["text_bytes"] / cold.seconds
    lead = ours / (size / (peer.seconds - peers_start.seconds))
    report("throughput of all quality rules / datatrove's", lead, ">= 30", cold, peer, peers_start)
    report("time with the measures stored / without", warm.seconds / cold.seconds, "", warm, cold)
    report("the largest process, in MB", cold.megabytes, "<= 500")


def domains(bench: Bench) -> None:
    with (bench.work / "domains.txt").open("w") as file:
        file.writelines(f"0.0.0.0 host-{number}.example.com\n" for number in range(5_000_000))
    with (bench.work / "pages.jsonl").open("w") as file:
        pages = ({"text": "A page.", "url": f"https://www.host-{49 * n}.example.com/{n}"} for n in range(200_000))
        file.writelines(f"{json.dumps(page)}\n" for page in pages)
    time_once(bench.ours(bench.work / "pages.jsonl", "corpus.keep_fields=url").command)
    keys = f"output.dir={bench.out}", f"select.blocked_domains={bench.work / 'domains.txt'}"
    (timing,) = race([bench.derived("select", *keys)], 1)
    report("MB with five million domains", timing.megabytes, "<= 500", timing)


def masking(bench: Bench) -> None:
    corpora = {"prose": bench.prose / "prose"} | ({"manuals and code": bench.gz} if bench.gz.exists() else {})
    for name, corpus in corpora.items():
        masked, plain = race(
            [bench.ours(corpus, "corpus.mask=[email,ip,phone,card]"), bench.ours(corpus)], bench.rounds
        )
        report(f"time with masking / without, {name}", masked.seconds / plain.seconds, "<= 1.15", masked, plain)


def exports(bench: Bench) -> None:
    time_once(bench.ours(bench.prose / "prose").command)
    names = "megatron", "nanotron", "olmo", "llmc"
    keys = f"output.dir={bench.out}", "export.shuffle=true"
    megatron, *others = race([bench.derived("export", *keys, f"export.format={name}") for name in names], bench.rounds)
    for name, other in zip(names[1:], others, strict=True):
        report(
            f"time of a shuffled export, {name} / megatron", other.seconds / megatron.seconds, "<= 1.0", other, megatron
        )
    source = f"mix.sources.all.dir={bench.out}"
    stages = [f"mix.stages.{name}.{key}" for name in "ab" for key in ("tokens=50M", "weights.all=1")]
    one = source, "mix.sources.all.weight=1", "mix.tokens=100M"
    staged, mixed = race([bench.derived("pack", source, *stages), bench.derived("pack", *one)], bench.rounds)
    report("time of two stages / one mix of their size", staged.seconds / mixed.seconds, "<= 1.0", staged, mixed)
