"""Real templates on real conversations, against `transformers`."""

import functools
import json
import re

import pytest

from pipeline import ChatConfig, CorpusConfig, EncodeConfig
from pipeline.chat.conversations import BadConversationError, conversation
from pipeline.chat.masks import ByteOffsets
from pipeline.corpus.batch import BatchBuilder
from pipeline.corpus.records import Columns
from pipeline.encoders.chat import ChatEncoder
from pipeline.encoders.encoder import EncoderOptions
from pipeline.errors import TokenizerError
from pipeline.output.columns import MASKS
from pipeline.tokenizer.engines.choice import choose_engines
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from tests.support import needs, oracle, tiny

CORPUS, MATCH = CorpusConfig(messages_field="messages"), EncodeConfig(special_tokens="match")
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
# They write a tool's result, or the end of one, where the assistant's turn is; or they end no call.
UNCERTAIN_WITH_TOOLS = {"apertus", "command-r-plus-tool-use", "deepseek-r1-distill", "gemma-4"}


def records():
    found = [{"messages": [{"role": role, "content": text} for role, text in turns]} for turns in AWKWARD]
    for name in ("messages-gsm8k.jsonl", "messages-tools-stock.jsonl", "messages-parts-reasoning.jsonl"):
        found += map(json.loads, needs.shared(f"chat-data/{name}").read_text().splitlines()[:2])
    for name in ("sharegpt-plain.json", "sharegpt-tools-zh.json"):
        found += [
            r | {"messages": r["conversations"]} for r in json.loads(needs.shared(f"chat-data/{name}").read_text())[:2]
        ]
    return found


class Encoders:
    """One tokenizer with many templates, in this process: a whole run for each would take minutes."""

    def __init__(self, folder):
        self.spec = Spec.merge(read_files(str(folder)))
        self._engine, self._ruler = choose_engines(self.spec, MATCH).active, ByteOffsets(self.spec)
        self._of = functools.cache(self._encoder)

    def _encoder(self, path, train_on):
        encoder = ChatEncoder(
            self.spec, EncoderOptions(CORPUS, MATCH, ChatConfig(template=str(path), train_on=train_on))
        )
        encoder._ruler = self._ruler
        return encoder

    def encode(self, path, record, train_on="assistant"):
        """The ids and the mask, or None for a reject."""
        builder = BatchBuilder(ChatEncoder.fields(CORPUS))
        builder.start("a")
        builder.add(Columns.of_records([(1, record)], ChatEncoder.fields(CORPUS)), 0)
        batch, framed = self._of(path, train_on).encode(builder.build(), self._engine, "uint32")
        return (framed.ids.values.tolist(), framed.columns[MASKS].tolist()) if len(batch) else None


@pytest.mark.parametrize("name", ["smollm2", "tinyllama-v1.1", "pythia"])
def test_ids_equal_apply_chat_template_and_masks_equal_its_masks(tmp_path, name):
    encoders, given = Encoders(needs.tokenizer(name)), records()
    folder = tiny.save(tmp_path, {path: content.decode() for path, content in encoders.spec.export().items()})
    templates = sorted(needs.shared("chat-templates").glob("*tagged.jinja" if name == "pythia" else "*.jinja"))
    talks = [conversation(record["messages"], None, record.get("tools"), None) for record in given]
    answers = oracle.ask(
        "chat", folder=folder, templates=templates, talks=[(talk.messages, talk.tools) for talk in talks]
    )
    uncertain, compared = set(), 0
    for path, expected in zip(templates, answers, strict=True):
        for record, theirs in zip(given, expected, strict=True):
            try:
                ours = encoders.encode(path, record)
            except TokenizerError:
                uncertain.add(path.stem)
                ours = encoders.encode(path, record, "all")
            assert (ours and ours[0]) == (theirs and theirs[0]), path.name
            if theirs and re.search(r"\{%-?\s*generation", path.read_text()):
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
        ids, mask = encoders.encode(path, given)
        found[path.stem] = encoders.spec.compiled.decode(
            [id for id, on in zip(ids, mask, strict=True) if on], skip_special_tokens=False
        )
        assert re.findall("AA.|QQ.", found[path.stem]) == ["AA1", "AA2"], path.name
    assert found["qwen2.5"] == "AA1<|im_end|>AA2<|im_end|>"
    assert found["llama-3.1"] == "AA1<|eot_id|>AA2<|eot_id|>"
    assert found["mistral-nemo"] == "AA1</s>AA2</s>"
    assert "AA1<|user|>" in found["glm-4.5"]


def test_every_real_file_is_understood():
    kinds = set()
    for path in needs.shared("chat-data").glob("[ms]*.json*"):
        text = path.read_text()
        for record in json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines()):
            try:
                talk = conversation(
                    record.get("messages") or record["conversations"],
                    None,
                    record.get("tools") or record.get("functions"),
                    None,
                )
            except BadConversationError as error:
                assert "images" in path.name and "image_url" in str(error)
                continue
            kinds |= {message["role"] for message in talk.messages}
            assert all(isinstance(message.get("content", ""), str) for message in talk.messages)
            calls = [call for message in talk.messages for call in message.get("tool_calls", ())]
            assert all(isinstance(call["function"]["arguments"], dict) for call in calls)
            assert all("name" in tool["function"] for tool in talk.tools or ())
    assert kinds == {"system", "user", "assistant", "tool"}
