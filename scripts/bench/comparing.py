"""Measure `tokenmill compare` on a sample: its time against one full run, and its figures against the full counts."""

import json
import subprocess
from typing import Any

from harness import TOKENMILL, Bench, report
from timing import Contender, race

_CANDIDATES = ("llama3", "qwen2", "gemma", "o200k-harmony", "deepseek")
# The field of the prose that names the collection which a document is from. An output keeps it as `record_source`.
_FIELD = "source"
# A group is large if it has this share of the text.
_LARGE_SHARE = 0.02


def compare(bench: Bench) -> None:
    corpus = bench.long_prose
    paths = ",".join(str(bench.tokenizer_path(name)) for name in _CANDIDATES)
    keys = [f"compare.tokenizers=[{paths}]", f"corpus.path={corpus}", f"compare.by={_FIELD}", "workers=2"]
    command = [*TOKENMILL, "compare", *keys, f"compare.report={bench.work / 'compared.html'}"]
    sampled, full = race([Contender(command), bench.ours(corpus, tokenizer=_CANDIDATES[0])], bench.rounds)
    what = f"comparing five large tokenizers / one full run with {_CANDIDATES[0]}"
    report(what, sampled.seconds / full.seconds, "<= 3", sampled, full)

    errors = []
    for name, candidate in zip(_CANDIDATES, _compared(*keys), strict=True):
        bench.clear_output()
        bench.tokenize(corpus, f"corpus.keep_fields={_FIELD}", tokenizer=name)
        (output,) = _compared(str(bench.out), f"compare.by=record_{_FIELD}")
        errors += _errors_in_large_groups(candidate, output)
    report("its largest error in a large group's tokens, in percent", 100 * max(errors), "<= 3")


def _compared(*words: str) -> list[dict[str, Any]]:
    done = subprocess.run([*TOKENMILL, "compare", *words, "format=json"], capture_output=True, check=True)
    outputs: list[dict[str, Any]] = json.loads(done.stdout)["outputs"]
    return outputs


def _errors_in_large_groups(candidate: dict[str, Any], output: dict[str, Any]) -> list[float]:
    """Predict each large group's tokens from its bytes per token in the sample, and return the relative errors."""
    sampled_rates = {group["name"]: group["bytes_per_token"] for group in candidate["groups"]}
    errors = []
    for group in output["groups"]:
        if group["text_bytes"] >= _LARGE_SHARE * output["text_bytes"]:
            predicted_tokens = group["text_bytes"] / sampled_rates[group["name"]]
            errors.append(abs(predicted_tokens / group["tokens"] - 1))
    return errors
