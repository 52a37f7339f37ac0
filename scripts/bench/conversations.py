"""The measurement of chat data: tokenmill against `apply_chat_template` of transformers, both with loss masks."""

import json
from pathlib import Path
from typing import NamedTuple

from harness import HERE, Bench, read_texts, report, shards_of
from timing import Contender, race

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers can give a mask only if the template marks the answers with `generation` tags, as this one does.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}"
)
_SHARDS = 16
_RIVAL_SHARDS = 2


class _Case(NamedTuple):
    """A corpus of conversations of one shape, and how many times as fast as transformers we should be on it."""

    name: str
    megabytes: int
    messages: int
    message_chars: int
    target: int


_CASES = [
    _Case("multi-turn", megabytes=100, messages=8, message_chars=600, target=10),
    _Case("single short turns", megabytes=30, messages=2, message_chars=80, target=4),
]


def chat(bench: Bench) -> None:
    """transformers is slow, so it gets only two shards. Its time for those, less its start-up, is scaled up to all."""
    template = bench.work / "template.jinja"
    template.write_text(TEMPLATE)
    tokenizer = bench.tokenizer_path(SMOLLM2)
    rival = [bench.oracle_python, HERE / "rivals.py", "with_transformers", tokenizer, bench.out, template]
    for case in _CASES:
        corpus = _write_conversations(bench, case)
        contenders = [
            bench.ours(corpus, "corpus.messages_field=messages", f"chat.template={template}", tokenizer=SMOLLM2),
            Contender(rival, bench.clear_output),
            Contender([*rival, *shards_of(corpus)[:_RIVAL_SHARDS]], bench.clear_output),
        ]
        ours, their_start, theirs = race(contenders, bench.rounds)
        their_seconds = their_start.seconds + (theirs.seconds - their_start.seconds) * _SHARDS / _RIVAL_SHARDS
        what = f"our throughput / apply_chat_template's, {case.name}"
        report(what, their_seconds / ours.seconds, f">= {case.target}", ours, their_start, theirs)
        report("the largest process, in MB", ours.megabytes, "<= 400")


def _write_conversations(bench: Bench, case: _Case) -> Path:
    """Cut prose into messages that alternate between the user and the assistant, and return the folder of them."""
    folder = bench.work / case.name
    folder.mkdir()
    chars_per_shard = case.megabytes * 10**6 // _SHARDS
    for shard in shards_of(bench.long_prose)[:_SHARDS]:
        text = " ".join(read_texts(shard, limit=4000))[:chars_per_shard]
        contents = [text[start : start + case.message_chars] for start in range(0, len(text), case.message_chars)]
        with (folder / shard.name.removesuffix(".gz")).open("w") as file:
            for first in range(0, len(contents) - case.messages, case.messages):
                messages = []
                for turn in range(case.messages):
                    role = "assistant" if turn % 2 else "user"
                    messages.append({"role": role, "content": contents[first + turn]})
                file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
    return folder
