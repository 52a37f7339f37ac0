"""Plan and publish a very large corpus that does not exist, to measure the driver process alone.

    python simulate.py REAL_OUTPUT SHARDS

The driver lists the corpus, checks the receipt that each finished unit of work has left, adds up their statistics, and
publishes a snapshot. Its cost grows with the number of shards, and a real corpus of 100,000 would take terabytes. So
the listing is made up, and each shard gets a copy of one real receipt from REAL_OUTPUT, with its own names put in.
Every unit then looks finished, and nothing is tokenized. All the rest is tokenmill's own code.

The job runs twice: once to publish, and once as a refresh that finds no change. The figures are printed as JSON.
"""

import json
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from pipeline import Config, OutputConfig, TokenizerConfig
from pipeline.build.job import TokenizeJob, read_published
from pipeline.build.part_search import PartSearch
from pipeline.build.pending_ledger import PendingLedger, TakedownRequest
from pipeline.build.tokenizer import ValidTokenizer, load_tokenizer, require_valid
from pipeline.execution.executors.local import Local
from pipeline.execution.runner import run_job
from pipeline.execution.scan import Scanner
from pipeline.output.output import Output
from pipeline.output.receipts import PARTS, UnitReceipt, receipt_path, unit_ids
from pipeline.read.listing.files import Listing
from pipeline.read.shard import Shard
from pipeline.read.units import divide
from pipeline.storage.disk import DiskStorage
from pipeline.storage.sealed import decode, seal_json
from pipeline.storage.storage import Entry


def main() -> None:
    real_output, shard_count = sys.argv[1:]
    with TemporaryDirectory() as folder:
        print(json.dumps(simulate(real_output, int(shard_count), folder)))


def simulate(real_output: str, shard_count: int, folder: str) -> dict[str, float]:
    """Publish the simulated corpus into `folder`. `real_output` must have been made with the default settings."""
    config = Config(tokenizer=TokenizerConfig(path=f"{real_output}/tokenizer"), output=OutputConfig(dir=folder))
    loaded = load_tokenizer(config, for_run=True)
    tokenizer = ValidTokenizer(loaded.spec, require_valid(loaded, config.validate))
    listing = Listing("simulated", [_simulated_shard(number) for number in range(shard_count)], {})
    storage = SimulatedParts(folder, _first_receipt(Output(real_output)))
    output = Output(folder)
    output.claim()
    output.storage = storage

    def start_job() -> TokenizeJob:
        head, previous = read_published(output, rebuild=False)
        ledger = PendingLedger(output, TakedownRequest.of(config), previous.manifest if previous else None)
        return TokenizeJob(config, output, head, previous, tokenizer, listing, PartSearch(Scanner(storage)), ledger)

    # Tell the storage under which ids the job will look for receipts. Each shard is large enough to be a unit.
    worker = start_job().tracker.worker
    for unit in divide(listing.shards, config.corpus):
        shard = unit.shards[0]
        unit_id = next(unit_ids(worker.key_of(unit), [shard.stamp]))
        storage.shards[unit_id] = shard

    figures: dict[str, float] = {}
    for expected_status in ("published", "unchanged"):
        storage.reads = 0
        start_time = time.perf_counter()
        result = run_job(storage, start_job, Local(config.executor, 1))
        if result.status != expected_status or result.made:
            raise SystemExit(f"The job should have ended as {expected_status} without any work, but gave {result}.")
        figures[f"{expected_status}_seconds"] = time.perf_counter() - start_time
        figures[f"{expected_status}_reads"] = storage.reads
    figures["report_bytes"] = Path(folder, "report.html").stat().st_size
    return figures


def _simulated_shard(number: int) -> Shard:
    """Describe a shard of 100 MB in S3. Its ETag stands for its content, so nothing tries to open it."""
    name = f"crawl-{number // 1000:03}/shard-{number:06}.jsonl.gz"
    return Shard(name, f"s3://corpus/{name}", 10**8, f"etag:{name}", "jsonl", "gzip")


def _first_receipt(output: Output) -> UnitReceipt:
    unit_id = output.snapshot().manifest.units[0]
    return decode(output.storage.read(receipt_path(unit_id)) or b"", UnitReceipt)


class SimulatedParts(DiskStorage):
    """A real folder, except that the receipts and parts in parts/ are made up. It counts the files that are read."""

    def __init__(self, root: str, model: UnitReceipt) -> None:
        super().__init__(root)
        self.reads = 0
        self.shards: dict[str, Shard] = {}  # by the ids of their units
        self._model = model
        self._model_json = msgspec.json.encode(model)

        # The model is cut once, at the names that differ between receipts. Making a copy is then only a join, and
        # adds little to the time that is measured.
        source, identity = next(iter(model.sources.items()))
        self._model_names = [model.unit.encode(), source.encode(), identity.digest.encode()]
        any_name = b"|".join(re.escape(name) for name in self._model_names)
        self._model_pieces = re.split(b"(%s)" % any_name, self._model_json)

    def read(self, path: str) -> bytes | None:
        self.reads += 1
        if not path.startswith(f"{PARTS}/"):
            return super().read(path)
        unit_id = Path(path).stem
        shard = self.shards[unit_id]
        new_names = [unit_id.encode(), shard.source.encode(), shard.stamp.encode()]
        replacements = dict(zip(self._model_names, new_names, strict=True))
        return seal_json(b"".join(replacements.get(piece, piece) for piece in self._model_pieces))

    def files(self, folder: str = "") -> dict[str, Entry]:
        if folder != PARTS:
            return super().files(folder)
        model_parts = list(self._model.files())
        entries = {}
        for unit_id in self.shards:
            entries[receipt_path(unit_id)] = Entry(len(self._model_json), 0)
            for part in model_parts:
                entries[part.path.replace(self._model.unit, unit_id)] = Entry(part.bytes, 0)
        return entries


if __name__ == "__main__":
    main()
