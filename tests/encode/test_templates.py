"""Real templates on real conversations, against `transformers`."""

import json
import re

import pytest

from pipeline.encode.chat.conversations import Record, read_conversation
from pipeline.encode.chat.messages import BadConversationError
from pipeline.encode.chat.reasoning import with_reasoning_apart
from pipeline.errors import TokenizerError
from pipeline.tokenizer.export import export_tokenizer
from tests.support import needs, oracle, tiny
from tests.support.sweeps import sweep
from tests.support.talks import ALL_LOSSES, Encoders

AWKWARD = [
    [
        ("system", "Be brief."),
        ("user", " Où est\tle café?\n"),
        ("assistant", "e\u0301\x04 日本語 😀"),
        ("user", "x"),
        ("assistant", " two  "),
    ],
    [("user", "Hi"), ("assistant", "<think>\nso\n</think>\n\nHello")],
]
# It ends no call.
UNCERTAIN_WITH_TOOLS = {"command-r-plus-tool-use"}
# They leave the last answer without an end, which is added.
OPEN_ENDED = {"apertus", "glm-4.5"}
# They need a call's arguments as a string, its content as null or another id. `transformers` is given none of those.
OTHER_CALLS = {"deepseek-v3", "deepseek-r1-distill", "functionary-3.2", "mistral-nemo", "mistral-small-3.2"}
# They read reasoning from a field, or remove it. For the others, `transformers` is given it in the text.
READS_THE_FIELD = ("deepseek", "glm", "gpt-oss", "nemotron", "qwen3.", "qwen3-tagged", "seed-oss")
AS_TRANSFORMERS = {"turns": "one", "allow_loss": ALL_LOSSES}


def records():
    found = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in AWKWARD]
    for name in ("messages-gsm8k.jsonl", "messages-tools-stock.jsonl", "messages-parts-reasoning.jsonl"):
        found += map(json.loads, needs.shared(f"chat-data/{name}").read_text().splitlines()[:2])
    for name in ("sharegpt-plain.json", "sharegpt-tools-zh.json"):
        found += [
            r | {"messages": r["conversations"]} for r in json.loads(needs.shared(f"chat-data/{name}").read_text())[:2]
        ]
    return found


def differs_on_purpose(name, talk):
    """Whether `transformers` would lose or misspell a part. Other tests have the exact text of these rows."""
    if name == "mistral-nemo":
        return talk.messages[0]["role"] == "system"
    if "tool-use" in name and "'str'" in str(talk.tools):
        return True
    has_reasoning = "reasoning_content" in str(talk.messages)
    return has_reasoning and name.startswith(("apertus", "deepseek", "gemma-4"))


def with_reasoning_in_text(message):
    if "reasoning_content" not in message:
        return message
    content = f"<think>\n{message['reasoning_content'].strip()}\n</think>"
    if message["content"]:
        content += f"\n\n{message['content']}"
    return {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": content}


@pytest.mark.parametrize("name", sweep(["smollm2", "tinyllama-v1.1", "pythia"], quick=["smollm2"]))
def test_ids_equal_apply_chat_template_and_masks_equal_its_masks(tmp_path, name):
    encoders, given = Encoders(needs.tokenizer(name)), records()
    folder = tiny.save(tmp_path, {path: content.decode() for path, content in export_tokenizer(encoders.spec).items()})
    templates = sorted(needs.shared("chat-templates").glob("*tagged.jinja" if name == "pythia" else "*.jinja"))
    talks = [read_conversation(Record(record["messages"], tools=record.get("tools"))) for record in given]
    talks = list(map(with_reasoning_apart, talks))
    in_field = [(talk.messages, talk.tools) for talk in talks]
    in_text = [(list(map(with_reasoning_in_text, talk.messages)), talk.tools) for talk in talks]
    answers = oracle.ask("chat", folder=folder, templates=templates, talks=in_field + in_text)
    uncertain, compared = set(), 0
    for path, both in zip(templates, answers, strict=True):
        expected = both[: len(talks)] if path.name.startswith(READS_THE_FIELD) else both[len(talks) :]
        for record, talk, theirs in zip(given, talks, expected, strict=True):
            try:
                (rows,) = encoders.encode(path, [record], **AS_TRANSFORMERS)
            except TokenizerError:
                uncertain.add(path.stem)
                (rows,) = encoders.encode(path, [record], **AS_TRANSFORMERS, train_on="all")
            if "leaves out every answer" in rows or (path.stem in OTHER_CALLS and "tool_calls" in str(talk.messages)):
                continue
            if "tool-use" in path.name and not talk.tools:
                continue  # `transformers` gives it None for the tools, and it raises an error
            if differs_on_purpose(path.stem, talk):
                continue
            ours = None if isinstance(rows, str) else rows[0]
            if ours and theirs and path.stem in OPEN_ENDED:
                ours[0][len(theirs[0]) - 1 :] = theirs[0][-1:]
            assert (ours and ours[0]) == (theirs and theirs[0]), (path.name, rows[:1] if ours else rows)
            # An answer of which the template writes nothing is not trained on.
            writes_all = "tool_calls" in path.read_text() or "tool_calls" not in str(talk.messages)
            if theirs and writes_all and re.search(r"\{%-?\s*generation", path.read_text()):
                assert ours[1] == theirs[1], path.name
            compared += bool(theirs)
    assert compared > 0.75 * len(templates) * len(given)
    assert uncertain == UNCERTAIN_WITH_TOOLS & {path.stem for path in templates}


def test_without_tags_the_mask_has_each_answer_and_its_end_and_nothing_of_the_user(tiny_tokenizer):
    encoders = Encoders(tiny_tokenizer)
    turns = [("user", "QQ1"), ("assistant", "AA1"), ("user", "QQ2"), ("assistant", "AA2")]
    record, found = {"messages": [{"role": role, "content": text} for role, text in turns]}, {}
    for path in needs.shared("chat-templates").glob("*.jinja"):
        given = record | (
            {"tools": [{"name": "f", "description": "d", "parameters": {"properties": {}}}]}
            if "tool-use" in path.name
            else {}
        )
        (((ids, mask),),) = encoders.encode(path, [given], allow_loss=("tools",), turns="one")
        found[path.stem] = encoders.spec.compiled.decode(
            [id for id, on in zip(ids, mask, strict=True) if on], skip_special_tokens=False
        )
        assert re.findall("AA.|QQ.", found[path.stem]) == ["AA1", "AA2"], path.name
    assert found["qwen2.5"] == "AA1<|im_end|>AA2<|im_end|>"
    assert found["llama-3.1"] == "AA1<|eot_id|>AA2<|eot_id|>"
    assert found["mistral-nemo"] == "AA1</s>AA2</s>"
    assert "AA1<|user|>" in found["glm-4.5"]
    assert found["glm-4.5"].endswith("AA2<|user|>")


def test_every_real_file_is_understood():
    kinds = set()
    for path in needs.shared("chat-data").glob("[ms]*.json*"):
        text = path.read_text()
        for record in json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines()):
            try:
                tools = record.get("tools") or record.get("functions")
                talk = read_conversation(Record(record.get("messages") or record["conversations"], tools=tools))
            except BadConversationError as error:
                assert "images" in path.name
                assert "image_url" in str(error)
                continue
            kinds |= {message["role"] for message in talk.messages}
            assert all(isinstance(message.get("content", ""), str) for message in talk.messages)
            calls = [call for message in talk.messages for call in message.get("tool_calls", ())]
            assert all(isinstance(call["function"]["arguments"], dict) for call in calls)
            assert all("name" in tool["function"] for tool in talk.tools or ())
    assert kinds == {"system", "user", "assistant", "tool"}
