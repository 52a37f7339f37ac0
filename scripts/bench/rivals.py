"""The programs that tokenmill is timed against: rivals.py NAME TOKENIZER_JSON OUT SHARD...

Each is written as its own documentation suggests, with two workers. `datatrove` and `datasets`
run in an environment with tokenizers 0.23, so every import is local to its function.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def write_synced(path: Path, batches: Iterable[Any], dtype: str = "uint16") -> None:
    with path.open("wb") as file:
        for ids in batches:
            ids.astype(dtype, copy=False).tofile(file)
        file.flush()
        os.fsync(file.fileno())


def bare_gigatoken(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Four shards a call keeps it near 1 GB. It uses both cores itself."""
    import gigatoken

    source: Any = gigatoken.ParquetFileSource if shards[0].endswith(".parquet") else gigatoken.JsonlFileSource
    engine = gigatoken.Tokenizer(tokenizer)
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
            write_synced(out / f"{Path(shard).name}.bin", map(encode, iter(lambda: file.readlines(1 << 20), [])))


def bare_tokenizers(tokenizer: str, out: Path, shards: list[str]) -> None:
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_encode_shards, [(tokenizer, out, shards[0::2]), (tokenizer, out, shards[1::2])])


def _encode_shard_the_old_way(tokenizer: str, shard: str) -> None:
    import gzip
    import json

    import tokenizers

    engine: Any = tokenizers.Tokenizer.from_file(tokenizer)
    with gzip.open(shard) as file:
        for lines in iter(lambda: file.readlines(1 << 20), []):
            engine.encode_batch_fast([json.loads(line)["text"] for line in lines])


def with_old_tokenizers(tokenizer: str, out: Path, shards: list[str]) -> None:
    """The peers' library alone, writing nothing: the least time that anything built on it can take."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_encode_shard_the_old_way, [(tokenizer, shard) for shard in shards])


def with_datatrove(tokenizer: str, out: Path, shards: list[str]) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(
        str(out / "tokens"), tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>", shuffle_documents=False
    )
    steps = [JsonlReader(str(Path(shards[0]).parent)), writer]
    LocalPipelineExecutor(steps, tasks=len(shards), workers=2, logging_dir=str(out / "logs")).run()


def minhash_with_datatrove(tokenizer: str, out: Path, shards: list[str]) -> None:
    """The three stages that find the duplicates, without the fourth, which writes the corpus again."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader

    signatures, buckets, removed = (str(out / name) for name in ("signatures", "buckets", "removed"))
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
            for own in filters:
                own.filter(Document(json.loads(line)["text"], ""))


def filters_of_datatrove(tokenizer: str, out: Path, shards: list[str]) -> None:
    """Every document meets all three sets, as ours do. With no shards, this is its start-up."""
    from datatrove.data import Document
    from datatrove.pipeline import filters as kinds

    filters = [kinds.GopherQualityFilter(), kinds.GopherRepetitionFilter(), kinds.FineWebQualityFilter()]
    filters[0].filter(Document("This loads the word splitter.", ""))
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_filter_shard, [(filters, shard) for shard in shards])


def with_datasets(tokenizer: str, out: Path, shards: list[str]) -> None:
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

    engine, rows = AutoTokenizer.from_pretrained(tokenizer), []
    with open(shard) as file:
        for lines in iter(lambda: file.readlines(1 << 20), []):
            talks = [json.loads(line)["messages"] for line in lines]
            found = engine.apply_chat_template(
                talks, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
            )
            rows += [np.concatenate(found[column]) for column in ("input_ids", "assistant_masks")]
    write_synced(out / f"{Path(shard).name}.bin", rows)


def with_transformers(tokenizer: str, out: Path, paths: list[str]) -> None:
    """The first path is the chat template."""
    from transformers import AutoTokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    AutoTokenizer.from_pretrained(tokenizer)
    with multiprocessing.Pool(2) as pool:
        pool.starmap(_apply_chat_template, [(tokenizer, out, Path(paths[0]).read_text(), shard) for shard in paths[1:]])


def without_statistics(tokenizer: str, out: Path, shards: list[str]) -> None:
    """tokenmill with counting, sampling, the summary and the report cut out, to see what they cost."""
    from pipeline.__main__ import main, prepare_process

    prepare_process()
    from dataclasses import make_dataclass

    from pipeline.stats.counter import TokenCounter
    from pipeline.stats.spot_checks import Examiner
    from pipeline.tokenizing import commit

    def totals(tally: Any, *_: object) -> object:
        return make_dataclass("Totals", ["documents", "tokens"])(tally.total().documents, tally.total().tokens)

    cuts: list[tuple[object, str, object]] = [
        *((owner, "__init__", lambda *_: None) for owner in (TokenCounter, Examiner)),
        (TokenCounter, "count", lambda *_: None),
        (Examiner, "examine", lambda *_: None),
        (commit, "summarize", totals),
        *((commit, name, lambda *_: b"") for name in ("histogram_parquet", "write_sources", "render_report")),
    ]
    for owner, name, replacement in cuts:
        getattr(owner, name)  # a renamed function must fail here, not go unmeasured
        setattr(owner, name, replacement)
    folders = [f"tokenizer.path={Path(tokenizer).parent}", f"corpus.path={Path(shards[0]).parent}"]
    sys.argv = ["tokenmill", "tokenize", *folders, f"output.dir={out}", "workers=2"]
    main()


if __name__ == "__main__":
    name, tokenizer_json, folder, *paths = sys.argv[1:]
    Path(folder).mkdir()
    globals()[name](tokenizer_json, Path(folder), paths)
