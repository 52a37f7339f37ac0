"""The measurements of chat data."""

import gzip
import json
from itertools import islice
from pathlib import Path

from harness import HERE, Bench, report
from timing import Contender, race

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}"
)
SHARDS = 16


def _write(bench: Bench, folder: Path, megabytes: int, turns: int, characters: int) -> None:
    folder.mkdir()
    for shard in sorted((bench.prose / "prose").iterdir())[:SHARDS]:
        with gzip.open(shard) as lines:
            text = " ".join(json.loads(line)["text"] for line in islice(lines, 4000))[: megabytes * 10**6 // SHARDS]
        pieces = [text[start : start + characters] for start in range(0, len(text), characters)]
        with (folder / shard.name.removesuffix(".gz")).open("w") as file:
            for start in range(0, len(pieces) - turns, turns):
                own = enumerate(pieces[start : start + turns])
                messages = [{"role": ("user", "assistant")[n % 2], "content": piece} for n, piece in own]
                file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")


def chat(bench: Bench) -> None:
    """`transformers` gets two of the shards, and its time without its start is scaled to all."""
    template = bench.work / "template.jinja"
    template.write_text(TEMPLATE)
    for name, megabytes, turns, characters, target in (
        ("multi-turn", 100, 8, 600, 10),
        ("single short turns", 30, 2, 80, 4),
    ):
        folder = bench.work / name
        _write(bench, folder, megabytes, turns, characters)
        keys = "corpus.messages_field=messages", f"chat.template={template}"
        script = [
            bench.oracle_python,
            HERE / "rivals.py",
            "with_transformers",
            bench.tokenizer(SMOLLM2),
            bench.out,
            template,
        ]
        rivals = [Contender([*script, *sorted(folder.iterdir())[:count]], bench.clear) for count in (0, 2)]
        ours, start, two = race([bench.ours(folder, *keys, repo=SMOLLM2), *rivals], bench.rounds)
        theirs = start.seconds + (two.seconds - start.seconds) * SHARDS / 2
        report(
            f"our throughput / apply_chat_template's, {name}", theirs / ours.seconds, f">= {target}", ours, start, two
        )
        report("the largest process, in MB", ours.megabytes, "<= 400")
