"""The programs that tokenmill is timed against. Each runs as a process of its own:

    python rivals.py NAME TOKENIZER_JSON OUT SHARD...

NAME is one of the functions in `RIVALS`. They all take the same arguments, whether they need them or not, and each
uses two cores in the way that its library's documentation suggests.

Every library is imported inside the function that uses it. So a rival pays only for its own imports, and this file also
runs in the second environment, which has datatrove and transformers with the older `tokenizers` that they need.
"""

import io
import multiprocessing
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any


def main() -> None:
    name, tokenizer, out, *shards = sys.argv[1:]
    Path(out).mkdir()
    rival = next(function for function in RIVALS if function.__name__ == name)
    rival(tokenizer, Path(out), shards)


def batches_of_lines(file: IO[Any] | io.IOBase) -> Iterator[list[Any]]:
    """Yield the lines of a file, about a mebibyte at a time."""
    while lines := file.readlines(1 << 20):
        yield lines


def write_synced(path: Path, batches: Iterable[Any], dtype: str = "uint16") -> None:
    """Write arrays of ids and sync them to the disk. tokenmill syncs its files too, so this keeps the race fair."""
    with path.open("wb") as file:
        for ids in batches:
            ids.astype(dtype, copy=False).tofile(file)
        file.flush()
        os.fsync(file.fileno())


def bare_gigatoken(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Encode with gigatoken alone, which reads the files and uses both cores by itself."""
    import gigatoken

    source: Any = gigatoken.ParquetFileSource if shards[0].endswith(".parquet") else gigatoken.JsonlFileSource
    engine = gigatoken.Tokenizer(tokenizer)
    # Four shards in a call keep its memory near 1 GB.
    for first in range(0, len(shards), 4):
        ids = engine.encode_files(source(shards[first : first + 4])).layout.content.data
        write_synced(out / f"{first}.bin", [ids], "uint16" if engine.vocab_size <= 2**16 else "uint32")


def _encode_shards(tokenizer: str, out: Path, shards: list[str]) -> None:
    import gzip

    import msgspec
    import numpy as np
    import tokenizers

    tokenizers.set_max_threads(1)
    compiled = tokenizers.Tokenizer.from_file(tokenizer).compile()

    def encode(lines: list[bytes]) -> Any:
        texts = [msgspec.json.decode(line)["text"] for line in lines]
        encodings = compiled.encode_batch(texts, truncation=None, padding=None)
        return np.concatenate([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    for shard in shards:
        with gzip.open(shard) as file:
            write_synced(out / f"{Path(shard).name}.bin", map(encode, batches_of_lines(file)))


def bare_tokenizers(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Encode with `tokenizers` 1.0 alone, in two processes that each take every second shard."""
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_encode_shards, [(tokenizer, out, shards[0::2]), (tokenizer, out, shards[1::2])])


def _encode_shard_with_old_tokenizers(tokenizer: str, shard: str) -> None:
    import gzip
    import json

    import tokenizers

    engine: Any = tokenizers.Tokenizer.from_file(tokenizer)
    with gzip.open(shard) as file:
        for lines in batches_of_lines(file):
            engine.encode_batch_fast([json.loads(line)["text"] for line in lines])


def with_old_tokenizers(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Encode with `tokenizers` 0.23, and write nothing. No tool that is built on that version can be faster."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_encode_shard_with_old_tokenizers, [(tokenizer, shard) for shard in shards])


def with_datatrove(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Tokenize the shards' folder with datatrove, without its shuffle."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(
        str(out / "tokens"), tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    steps = [JsonlReader(str(Path(shards[0]).parent)), writer]
    LocalPipelineExecutor(steps, tasks=len(shards), workers=2, logging_dir=str(out / "logs")).run()


def minhash_with_datatrove(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Find near duplicates with datatrove's MinHash.

    Its fourth stage is left out. That one writes the corpus again without the duplicates, which `select` does not do.
    """
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader

    signatures, buckets, removed = (str(out / name) for name in ("signatures", "buckets", "removed"))
    # Each stage has its steps, and its number of tasks.
    stages = [
        ([JsonlReader(str(Path(shards[0]).parent)), minhash.MinhashDedupSignature(signatures)], len(shards)),
        ([minhash.MinhashDedupBuckets(signatures, buckets)], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(buckets, removed)], 1),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=2, logging_dir=str(out / f"logs-{number}")).run()


def _filter_shard(filters: list[Any], shard: str) -> None:
    import gzip
    import json

    from datatrove.data import Document

    with gzip.open(shard) as file:
        for line in file:
            for quality_filter in filters:
                quality_filter.filter(Document(json.loads(line)["text"], ""))


def filters_of_datatrove(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Apply datatrove's three sets of quality rules. Each document goes through all three, as it does in tokenmill.

    With no shards, this measures the start-up alone.
    """
    from datatrove.data import Document
    from datatrove.pipeline import filters as builtin

    filters = [builtin.GopherQualityFilter(), builtin.GopherRepetitionFilter(), builtin.FineWebQualityFilter()]
    filters[0].filter(Document("This loads the word splitter.", ""))
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_filter_shard, [(filters, shard) for shard in shards])


def with_datasets(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Tokenize with `load_dataset` and `map`, as most training scripts do."""
    import datasets
    import tokenizers

    engine: Any = tokenizers.Tokenizer.from_file(tokenizer)
    rows = datasets.load_dataset("json", data_files=shards, split="train", cache_dir=str(out / "cache"), num_proc=2)
    rows.map(
        lambda batch: {"input_ids": [encoding.ids for encoding in engine.encode_batch_fast(batch["text"])]},
        batched=True,
        num_proc=2,
        remove_columns=["text"],
    )


def _apply_chat_template(tokenizer: str, out: Path, template: str, shard: str) -> None:
    import json

    import numpy as np
    from transformers import AutoTokenizer

    engine = AutoTokenizer.from_pretrained(tokenizer)
    arrays = []
    with open(shard) as file:
        for lines in batches_of_lines(file):
            conversations = [json.loads(line)["messages"] for line in lines]
            encoded = engine.apply_chat_template(
                conversations, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
            )
            arrays += [np.concatenate(encoded[column]) for column in ("input_ids", "assistant_masks")]
    write_synced(out / f"{Path(shard).name}.bin", arrays)


def with_transformers(tokenizer: str, out: Path, paths: list[str]) -> None:
    """Encode conversations with `apply_chat_template`. `paths` has the chat template first, and then the shards.

    With no shards, this measures the start-up alone, which includes loading the tokenizer.
    """
    from transformers import AutoTokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    AutoTokenizer.from_pretrained(tokenizer)
    template_file, *shards = paths
    template = Path(template_file).read_text()
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_apply_chat_template, [(tokenizer, out, template, shard) for shard in shards])


def without_statistics(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Run tokenmill with its counting, sampling, summary and report replaced by stubs, to see what those cost."""
    from pipeline.__main__ import main as run_tokenmill
    from pipeline.__main__ import prepare_process

    prepare_process()  # As in a real run, this must come before the other imports.
    from dataclasses import make_dataclass

    from pipeline.build import commit
    from pipeline.build.history import History
    from pipeline.stats import counter
    from pipeline.stats.counter import TokenCounter
    from pipeline.stats.spot_checks import Sampler, SpotChecker

    def totals(tally: Any, *_: object) -> object:
        return make_dataclass("Totals", ["documents", "tokens"])(tally.total().documents, tally.total().tokens)

    # Each stub is a class or a module, the name of a function in it, and what replaces that.
    stubs: list[tuple[object, str, object]] = [
        *((owner, "__init__", lambda *_: None) for owner in (TokenCounter, SpotChecker)),
        (TokenCounter, "count", lambda *_: None),
        *((counter, name, lambda *_: None) for name in ("row_hashes", "count_profiles")),
        (Sampler, "pick", lambda *_: []),
        (SpotChecker, "check", lambda *_: None),
        (commit, "summarize", totals),
        (commit, "published_run", lambda *_: None),
        *((History, name, lambda *_: None) for name in ("ending_with", "save")),
        *((commit, name, lambda *_: b"") for name in ("histogram_parquet", "write_sources", "render_report")),
    ]
    for owner, name, replacement in stubs:
        getattr(owner, name)  # If a function has been renamed, fail here, and do not leave it running unnoticed.
        setattr(owner, name, replacement)
    folders = [f"tokenizer.path={Path(tokenizer).parent}", f"corpus.path={Path(shards[0]).parent}"]
    sys.argv = ["tokenmill", "tokenize", *folders, f"output.dir={out}", "workers=2"]
    run_tokenmill()


def train_with_tokenizers(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Train a BPE with the trainer of `tokenizers` 0.23. It gets the given tokenizer's split, size and added tokens."""
    import json

    import tokenizers

    library: Any = tokenizers  # the types are those of version 1, which has no trainer
    ours = library.Tokenizer.from_file(tokenizer)
    theirs = library.Tokenizer(library.models.BPE())
    theirs.pre_tokenizer = ours.pre_tokenizer
    trainer = library.trainers.BpeTrainer(
        vocab_size=ours.get_vocab_size(),
        special_tokens=list(ours.get_added_tokens_decoder().values()),
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    (shard,) = shards
    with open(shard, "rb") as file:
        theirs.train_from_iterator((json.loads(line)["text"] for line in file), trainer)
    theirs.save(str(out / "tokenizer.json"))


RIVALS = [
    bare_gigatoken,
    bare_tokenizers,
    with_old_tokenizers,
    with_datatrove,
    minhash_with_datatrove,
    filters_of_datatrove,
    with_datasets,
    with_transformers,
    without_statistics,
    train_with_tokenizers,
]

if __name__ == "__main__":
    main()
