"""Conversations in tables, selections and packs."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import MixSource
from pipeline.encode.conversation import ChatEncoder
from pipeline.errors import ConfigError, RefusedError
from tests.support import formats, needs, tiny
from tests.support.mill import Mill, read_table
from tests.support.talks import TEMPLATE, shown, talk, template, write

pytestmark = pytest.mark.long

SYSTEM = {"role": "system", "content": " ".join(f"rule{number}" for number in range(400))}


def using(mill, name):
    mill.keys |= {"chat__template": template(name), "corpus__messages_field": "messages"}
    return mill


def questions():
    return [json.loads(line) for line in needs.shared("chat-data/messages-gsm8k.jsonl").read_text().splitlines()]


def test_a_table_gives_the_rows_of_json_lines(mill):
    def record(name, arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
        properties = {key: {"type": "string"} for key in arguments}
        return {"messages": [*talk("Q"), call], "tools": [{"name": name, "parameters": {"properties": properties}}]}

    records = [record("weather", {"city": "Oslo"}), record("clock", {"zone": "UTC"})]
    write(using(mill, "qwen2.5"), *records)
    pq.write_table(pa.Table.from_pylist(records), mill.corpus / "b.parquet")
    as_text = {key: [[json.dumps(item) for item in record[key]] for record in records] for key in records[0]}
    columns = {key: pa.array(cells, pa.list_(pa.string())).cast(pa.list_(pa.json_())) for key, cells in as_text.items()}
    pq.write_table(pa.table(columns), mill.corpus / "c.parquet")
    mill.run()
    assert shown(mill) == shown(mill)[:2] * 3


def test_shared_context_makes_no_copy_and_no_leak(mill):
    records = [{"messages": [SYSTEM, *record["messages"]]} for record in questions()]
    write(using(mill, "qwen2.5"), *records[:40])
    mill.run()
    (mill.folder / "test.jsonl").write_bytes(formats.lines(records[39:]))
    removed = mill.removed(select__dedup="near", select__benchmarks=[str(mill.folder / "test.jsonl")])
    assert [(row["row"], row["reason"]) for row in removed] == [(39, "benchmark")]


def test_a_test_question_is_found_in_a_system_message_or_a_document(mill):
    question = "A farmer has seventeen sheep, and all but nine of them run away. How many does she still have?"
    (mill.folder / "t.jinja").write_text("{% for d in documents or [] %}{{ d.text }}{% endfor %}" + TEMPLATE)
    (mill.folder / "test.jsonl").write_bytes(formats.lines([{"question": question}]))
    write(
        mill,
        [SYSTEM, *talk("Solve it.", "Nine.")],
        [{"role": "system", "content": question}, *talk("Solve it.", "Nine.")],
        talk("Solve it.", "Nine."),
        {"system": question, "messages": talk("Solve it.", "Nine.")},
        {"documents": [{"text": question}], "messages": talk("Solve it.", "Nine.")},
        [SYSTEM, *talk(question, "Nine.")],
    )
    mill.run(chat__template=mill.folder / "t.jinja", corpus__messages_field="messages")
    removed = mill.removed(select__benchmarks=[str(mill.folder / "test.jsonl")])
    assert [row["row"] for row in removed] == [1, 3, 4, 5]


def test_conversations_that_were_stored_without_their_system_text_need_a_refresh(mill, monkeypatch):
    write(using(mill, "qwen2.5"), talk("Q", "A"))
    (mill.folder / "test.jsonl").write_bytes(formats.lines([{"question": SYSTEM["content"]}]))
    benchmarks = [str(mill.folder / "test.jsonl")]
    with monkeypatch.context() as patch:
        patch.setattr(ChatEncoder, "revision", 2)
        mill.run()
    with pytest.raises(RefusedError, match="text of their system messages"):
        mill.removed(select__benchmarks=benchmarks)
    mill.run()
    assert mill.removed(select__benchmarks=benchmarks) == []


def test_copies_are_found_across_dates_and_not_across_masks_or_templates(mill, tiny_tokenizer):
    other = using(Mill(mill.folder / "other", tiny_tokenizer), "gpt-oss")
    weighted = [[*talk("Q"), {"role": "assistant", "content": "A", "weight": n}, *talk("R", "B")] for n in (0, 1)]
    for own, date in ((using(mill, "gpt-oss"), "2001-01-01"), (other, "2002-02-02")):
        write(own, *weighted)
        own.run(chat__date=date)
    keys = {"mix__sources": {"a": MixSource(dir=mill.out), "b": MixSource(dir=other.out)}, "select__dedup": "exact"}
    # The second conversation has two answers to train on, and gpt-oss needs a row for each.
    assert [(row["name"], row["row"]) for row in mill.removed(**keys)] == [("b", 0), ("b", 1), ("b", 1)]
    using(other, "qwen3").run(output__rebuild=True)
    with pytest.raises(RefusedError, match="gpt-oss.jinja.*qwen3.jinja"):
        mill.pack(**keys, pack__dir=mill.folder / "p")


def test_the_rows_of_a_conversation_and_the_answers_to_a_question_stay_together(mill):
    talks = [talk(f"Q{n % 20}", f"<think>a</think>A{n}", "More", "<think>b</think>B") for n in range(80)]
    write(using(mill, "qwen3"), *talks, talks[0])
    result = mill.run()
    assert (result.documents, result.stats["records"]["read"], result.stats["chat"]["rows"]) == (81, 81, 162)
    assert mill.verify().ok
    assert len(mill.show(show__source="a.jsonl", show__row=79).documents) == 2
    keys = {"select__dedup": "exact", "select__validation_fraction": 0.3}
    assert [row["row"] for row in mill.removed(**keys)] == [80, 80]
    mill.pack(**keys, pack__dir=mill.folder / "p", pack__strategy="none")
    splits = [shown(mill, read_table(mill.folder / "p" / name).to_pylist()) for name in ("train", "validation")]
    train, held = ({text.split("<|im_end|>")[0] for text in texts} for texts in splits)
    assert held
    assert not train & held
    assert sum(map(len, splits)) == 160
    for budget in (1000, 1030, 1060):
        mill.pack(pack__dir=mill.folder / "m", pack__strategy="none", mix__tokens=budget)
        (index,) = (
            mill.folder / "m" / file["path"] for file in mill.json("../m/tokenmill")["figures"]["index"]["train"]
        )
        assert set(Counter(pa.ipc.open_stream(index).read_all()["row"].to_pylist()).values()) == {2}
    with pytest.raises(ConfigError, match="mix.by=tokens"):
        mill.export(export__dir=mill.folder / "e", export__drop_masks=True, mix__by="trained_tokens", mix__tokens=99)


def test_the_turns_that_fit_are_kept_and_shares_are_those_of_the_pack(mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    write(mill, talk("Q", "A", "R", "B" * 99), talk("Q" * 99, "A"), talk("S", "C"))
    mill.run(chat__template=mill.folder / "t.jinja", corpus__messages_field="messages")
    figures = mill.pack(pack__dir=mill.folder / "p", pack__length=15, pack__too_long="turns").figures
    rows = shown(mill, read_table(mill.folder / "p/train").to_pylist())
    assert sorted(rows) == ["<s><|user|>Q<|/user|>Bot: [A</s>]", "<s><|user|>S<|/user|>Bot: [C</s>]"]
    train = figures["splits"]["train"]
    assert figures["sources"][0]["tokens"] == train["tokens"] == mill.json("stats")["tokens"] - train["dropped"]
    assert (train["cuts"], train["too_long"]) == (1, 1)


@pytest.mark.parametrize("too_long", ["turns", "drop"])
def test_the_dropped_tokens_of_a_conversation_in_several_rows_are_counted_once(mill, too_long):
    write(using(mill, "qwen3"), talk("Q", f"<think>{'a ' * 200}</think>A", "R", "<think>b</think>B"), talk("S", "C"))
    total = mill.run().tokens
    train = mill.pack(pack__dir=mill.folder / "p", pack__length=200, pack__too_long=too_long).figures["splits"]["train"]
    assert train["dropped"] == total - train["tokens"] > 0


def test_a_short_conversation_about_its_system_message_is_no_copy_of_one_about_another(mill):
    systems = [{"role": "system", "content": f"review {number} " * 30} for number in (0, 1, 2, 1)]
    write(using(mill, "qwen2.5"), *([system, *talk("Is this review positive?", "Yes")] for system in systems))
    mill.run()
    assert [row["row"] for row in mill.removed(select__dedup="near")] == [3]


def test_a_named_token_reaches_the_template_and_the_saved_tokenizer(mill, tiny_tokenizer):
    config = json.loads((tiny_tokenizer / "tokenizer_config.json").read_text()) | {"eot_token": "<|/user|>"}
    files = {"tokenizer.json": (tiny_tokenizer / "tokenizer.json").read_text(), "tokenizer_config.json": config}
    files["chat_template.jinja"] = TEMPLATE.replace("<|/user|>", "{{ eot_token }}")
    write(mill, talk("Q", "A"))
    mill.run(tokenizer__path=tiny.save(mill.folder / "t", files), corpus__messages_field="messages")
    assert shown(mill) == ["<s><|user|>Q<|/user|>Bot: [A</s>]"]
    assert mill.json("tokenizer/tokenizer_config")["eot_token"] == "<|/user|>"


def test_a_template_that_strips_all_reasoning_is_named_before_any_work(mill):
    findings = using(mill, "deepseek-r1-distill").cli("validate").stdout
    assert "strips all reasoning" in findings
    assert "_training.jinja" in findings
