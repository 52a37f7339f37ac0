"""Plan and publish a very large corpus that does not exist: simulate.py OUT SHARDS

The listing and the receipts are synthetic, each receipt a copy of a real one under another name.
Everything else is the driver's own code. Prints the seconds of each step as JSON.
"""

import json
import re
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from pipeline import Config, OutputConfig, TokenizerConfig
from pipeline.corpus.blocklist import Blocklist
from pipeline.corpus.listing.files import Listing
from pipeline.corpus.shard import Shard
from pipeline.corpus.units import divide
from pipeline.jobs.executors.local import Local
from pipeline.jobs.runner import run_job
from pipeline.jobs.scan import Scanner
from pipeline.output.output import Output
from pipeline.output.receipts import PARTS, UnitReceipt, receipt_path, unit_ids
from pipeline.storage.disk import DiskStorage
from pipeline.storage.sealed import decode, seal_json
from pipeline.storage.storage import Entry
from pipeline.tokenizing.blocklist import BlockedIdScan
from pipeline.tokenizing.job import TokenizeJob, read_published
from pipeline.tokenizing.tokenizer import ValidTokenizer, load_tokenizer, require_valid


class SimulatedParts(DiskStorage):
    """A real folder, except that parts/ is made up. Counts the files that are asked for."""

    def __init__(self, root: str, model: bytes) -> None:
        super().__init__(root)
        self.reads: Counter[str] = Counter()
        self.shards: dict[str, Shard] = {}
        self._receipt = decode(model, UnitReceipt)
        self._model = model = msgspec.json.encode(self._receipt)
        source, identity = next(iter(self._receipt.sources.items()))
        self._names = [name.encode() for name in (self._receipt.unit, source, identity.digest)]
        self._pieces = re.split(b"(%s)" % b"|".join(map(re.escape, self._names)), model)

    def read(self, path: str) -> bytes | None:
        self.reads[path.partition("/")[0]] += 1
        if not path.startswith(f"{PARTS}/"):
            return super().read(path)
        id = Path(path).stem
        names = dict(zip(self._names, (id, self.shards[id].source, self.shards[id].stamp), strict=True))
        return seal_json(b"".join(names[piece].encode() if piece in names else piece for piece in self._pieces))

    def files(self, folder: str = "") -> dict[str, Entry]:
        if folder != PARTS:
            return super().files(folder)
        found = {receipt_path(id): Entry(len(self._model), 0) for id in self.shards}
        for file in self._receipt.files():
            found |= {file.path.replace(self._receipt.unit, id): Entry(file.bytes, 0) for id in self.shards}
        return found


def simulate(real: str, count: int, folder: str) -> dict[str, float]:
    """`real` is an output with default settings, whose first receipt is the model."""
    model = Output(real)
    config = Config(tokenizer=TokenizerConfig(path=f"{real}/tokenizer"), output=OutputConfig(dir=folder))
    subject = load_tokenizer(config, for_run=True)
    tokenizer, output = ValidTokenizer(subject.spec, require_valid(subject, config.validate)), Output(folder)
    output.claim()
    output.storage = storage = SimulatedParts(
        folder, model.storage.read(receipt_path(model.snapshot().manifest.units[0])) or b""
    )
    names = (f"crawl-{n // 1000:03}/shard-{n:06}.jsonl.gz" for n in range(count))
    listing = Listing(
        "simulated", [Shard(n, f"s3://corpus/{n}", 10**8, f"etag:{n}", "jsonl", "gzip") for n in names], {}
    )

    def start() -> TokenizeJob:
        head, previous = read_published(output, rebuild=False)
        return TokenizeJob(
            config, output, head, previous, tokenizer, listing, BlockedIdScan(Scanner(storage), Blocklist())
        )

    worker = start().tracker.worker
    for unit in divide(listing.shards, config.corpus):
        storage.shards[next(unit_ids(worker.key_of(unit), [unit.shards[0].stamp]))] = unit.shards[0]
    figures: dict[str, float] = {}
    for expected in ("published", "unchanged"):
        storage.reads.clear()
        began = time.perf_counter()
        result = run_job(storage, start, Local(config.executor, 1))
        if (result.status, result.made) != (expected, 0):
            raise SystemExit(f"expected {expected}, and got {result}")
        figures |= {f"{expected}_seconds": time.perf_counter() - began, f"{expected}_reads": storage.reads.total()}
    return figures | {"report_bytes": Path(folder, "report.html").stat().st_size}


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        print(json.dumps(simulate(sys.argv[1], int(sys.argv[2]), scratch)))
