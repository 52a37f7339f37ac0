"""What a record says is trained on as it was meant, or the record is rejected."""

import json
import re
from collections import Counter

import pytest

from pipeline.encode.chat.conversations import Record, read_conversation
from pipeline.errors import TokenizerError
from tests.support import needs
from tests.support.sweeps import sweep
from tests.support.talks import Encoders, answer, bracketed, talk

WEATHER = {"name": "weather", "description": "Sky", "parameters": {"type": "object", "properties": {}}}
CITY = {"city": {"type": "string", "description": "Where"}}
ALPACA = (("text_template", r"{instruction}\n\n{input}"), ("completion_field", "output"))
COMPLETION = (("text_field", "prompt"), ("completion_field", "completion"))


@pytest.fixture(scope="module")
def minimind():
    return Encoders(needs.tokenizer("minimind"), "text")


def calls(*cities):
    return [
        {"id": "a1b2c3d4e", "function": {"name": "weather", "arguments": json.dumps({"city": city})}} for city in cities
    ]


def with_tools(call):
    result = {"role": "tool", "name": "weather", "tool_call_id": "a1b2c3d4e", "content": "Sleet"}
    return {"messages": [*talk("Sky?"), call, result, answer("Wet.")], "tools": [WEATHER]}


def trained(rows):
    assert not isinstance(rows, str), rows
    return "|".join(re.findall(r"\[(.*?)\]", "".join(rows), re.DOTALL))


@pytest.mark.parametrize(
    ("name", "record", "kind"),
    [
        ("gpt-oss", with_tools(answer(tool_calls=calls("Oslo", "Oslo"))), "calls"),
        ("llama-3.1", with_tools(answer("a", tool_calls=calls("Oslo"))), "messages"),
        ("smollm3", with_tools(answer(tool_calls=calls("Oslo"))) | {"tools": None}, "calls"),
        ("deepseek-v3.1", with_tools(answer(tool_calls=calls("Oslo"))), "tools"),
        ("qwen2.5", [{"role": "developer", "content": "a"}, *talk("Q", "A")], "messages"),
        ("qwen2.5", {"messages": talk("Q", "A"), "documents": [{"text": "a"}]}, "documents"),
        ("qwen2.5", {"messages": talk("Q", "A"), "documents": {"text": "a"}}, "documents"),
        ("granite-3.3", {"messages": talk("Q", "A"), "documents": "a passage"}, "documents"),
        ("qwen2.5", {"messages": talk("Q", "A"), "label": False}, "label"),
        ("qwen2.5", {"messages": talk("Q", "A"), "history": [["R", "B"]]}, "messages"),
        ("qwen2.5", {"system": "a", "messages": [{"role": "system", "content": "b"}, *talk("Q", "A")]}, "messages"),
        ("qwen3", talk("Greet Ann", "Greet Ann </think>Done"), "messages"),
    ],
)
def test_a_loss_is_a_reject_that_names_the_key_that_consents(minimind, name, record, kind):
    assert f"chat.allow_loss=[{kind}]" in minimind.shown(name, record)
    assert len(minimind.shown(name, record, allow_loss=(kind,))) == 1


def test_reasoning_is_a_loss_if_a_template_strips_it_and_its_turn_is_not_known(minimind, tmp_path):
    (tmp_path / "t").write_text(
        "{% for i in range(messages | length) %}{% set m = messages[i] %}{% if m.role == 'user' %}{{ m.content }}"
        "{% else %}{% generation %}{{ m.content.split('</think>')[-1] }}{% endgeneration %}{% endif %}{% endfor %}"
    )
    record = [*talk("Q"), answer("4", reasoning_content="Count.")]
    assert "chat.allow_loss=[reasoning]" in minimind.shown(tmp_path / "t", record)
    assert minimind.shown(tmp_path / "t", record, allow_loss=("reasoning",)) == ["Q[4]"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "glm-4.5"])
def test_each_answer_is_trained_on_once_with_its_reasoning(minimind, name):
    turns = [*talk("Q1"), answer("A1", thinking="R1"), *talk("Q2"), answer("A2", thinking="R2"), *talk("Thanks")]
    rows = minimind.shown(name, turns)
    assert [re.findall(r"[RAQ]\d", trained([row])) for row in rows] == [["R1", "A1"], ["R2", "A2"]]
    assert rows[0] == minimind.shown(name, turns[:2], turns="one")[0]
    assert "R1" not in rows[1]
    assert re.findall(r"[RA]\d", trained(minimind.shown(name, turns[:4], turns="one"))) == ["A1", "R2", "A2"]


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-r1-distill", "functionary-3.2", "gemma-4", "qwq"])
def test_a_call_is_trained_on_and_its_result_is_not(minimind, name):
    rows = minimind.shown(name, with_tools(answer(None, tool_calls=calls("Oslo"))), allow_loss=("tools",))
    assert re.findall("Oslo|Sleet|Wet|None|outputs|<tool_response", trained(rows)) == ["Oslo", "Wet"], rows
    assert "Sleet" in rows[0]
    assert "<｜Assistant｜><｜end" not in rows[0].replace("[", "")


def test_a_result_whose_closing_bracket_starts_the_next_answer_is_not_trained_on(minimind):
    record = with_tools(answer(tool_calls=calls("Oslo")))
    record["messages"][2]["content"] = "OK"  # with its brackets, this looks like a marker
    (((ids, mask),),) = minimind.encode(needs.shared("chat-templates/apertus.jinja"), [record])
    learned = minimind.spec.compiled.decode([id for id, on in zip(ids, mask, strict=True) if on])
    assert learned == '<|tools_prefix|>[{"weather": {"city": "Oslo"}}]<|tools_suffix|>Wet.<|assistant_end|>'


@pytest.mark.parametrize("ids", [(None, None), ("call_1", "call_2"), ("a1b2c3d4e", "call_2")])
def test_calls_get_the_ids_that_a_template_insists_on(minimind, ids):
    both = [call | {"id": id} for call, id in zip(calls("Oslo", "Rome"), ids, strict=True)]
    results = [{"role": "tool", "tool_call_id": id, "content": "Sleet"} for id in ids]
    record = {"messages": [*talk("Sky?"), answer(tool_calls=both), *results, answer("Wet.")], "tools": [WEATHER]}
    (row,) = minimind.shown("mistral-small-3.2", record)
    of_calls = re.findall(r"\[CALL_ID\](\w{9})\[", row)
    assert len(set(of_calls)) == 2
    assert re.findall(r"\[TOOL_RESULTS\](\w+)", row) == of_calls
    assert ("a1b2c3d4e" in of_calls) == ("a1b2c3d4e" in ids)


def with_tool(**keys):
    return {"messages": talk("Q", "A"), "tools": [{"name": "weather", "description": "Sky", **keys}]}


@pytest.mark.parametrize("name", ["apertus", "functionary-3.2", "gemma-4", "gpt-oss", "seed-oss"])
@pytest.mark.parametrize("keys", [{"parameters": CITY}, {"input_schema": {"type": "object", "properties": CITY}}])
def test_a_template_that_walks_a_tools_schema_is_given_one(minimind, name, keys):
    (row,) = minimind.shown(name, with_tool(**keys))
    assert [row] == minimind.shown(name, with_tool(parameters={"type": "object", "properties": CITY}))


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("gpt-oss", {"parameters": {"city": "string"}}, "city?: string"),
        ("seed-oss", {}, "def weather():"),
        ("hermes-3-tool-use", {"parameters": {"properties": {"days": {"type": "int, optional"}}}}, "(days: int)"),
        ("qwen2.5", {"parameters": {"city": "str"}}, '"parameters": {"city": "str"}'),
    ],
)
def test_a_tool_is_corrected_only_as_far_as_its_template_needs(minimind, name, keys, expected):
    (row,) = minimind.shown(name, with_tool(**keys))
    assert expected in row


def test_the_id_of_a_bare_call_is_written_once(minimind):
    call = answer(tool_calls=[{"id": "a1b2c3d4e", "name": "weather", "arguments": {}}])
    (row,) = minimind.shown("mistral-nemo", with_tools(call))
    assert '[{"name": "weather", "arguments": {}, "id": "a1b2c3d4e"}]' in row


def test_a_templates_error_is_explained_by_what_it_cannot_write(minimind):
    assert "cannot write tool calls" in minimind.shown("gemma-3", with_tools(answer(tool_calls=calls("Oslo"))))
    assert "cannot write a system message" in minimind.shown("gemma-1", {"system": "S", "messages": talk("Q", "A")})
    two_calls = with_tools(answer(tool_calls=calls("Oslo", "Rome")))
    assert minimind.shown("llama-3.1", two_calls).startswith("the chat template raised: This model only supports")


def test_a_template_for_tools_takes_a_conversation_without_any(minimind):
    assert minimind.shown("hermes-3-tool-use", talk("Q", "A"))[0].endswith("assistant\n[A<|im_end|>]\n")


def test_the_last_turn_has_its_calls(minimind):
    record = with_tools(answer(tool_calls=[{"name": "weather", "parameters": {"city": "Oslo"}}]))
    record["messages"][:0] = talk("Hi", "Hello")
    assert re.findall("Hello|Oslo|Wet", trained(minimind.shown("qwen2.5", record, train_on="last"))) == ["Oslo", "Wet"]


@pytest.mark.parametrize(
    "flag",
    [
        {"train": False},
        {"training": "False"},
        {"masked": True},
        {"loss_mask": 0},
        {"weight": -1},
        {"loss": False},
        {"loss_scale": 0},
    ],
)
@pytest.mark.parametrize("name", ["qwen2.5", "qwen2.5-tagged"])
def test_a_marked_answer_is_not_learned(minimind, name, flag):
    learned = trained(minimind.shown(name, [*talk("Q"), answer("Wrong", **flag), *talk("R", "Right")]))
    assert "Right" in learned
    assert "Wrong" not in learned


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (answer("A", weight=0.5), '"weight"'),
        (answer(" "), "empty answer"),
        (answer("A", loss=False), "each is marked as not to be learned"),
        ({"role": "gpt", "body": "A"}, "body"),
        (answer("A", images=["a.png"]), "image"),
        (answer("A", thinking="a", reasoning_content="b"), "two different reasonings"),
        (answer([{"type": "text", "text": "A", "train": False}]), "only a part"),
        (answer("A", train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}]), "only a part"),
    ],
)
def test_what_cannot_be_obeyed_is_rejected(minimind, message, reason):
    assert reason in minimind.shown("qwen3", [*talk("Q"), message])


def test_a_record_with_an_image_or_with_several_answers_is_rejected(minimind):
    assert "image" in minimind.shown("qwen3", {"messages": talk("Q", "A"), "images": ["a.png"]})
    assert len(minimind.shown("qwen3", {"messages": talk("Q", "A"), "images": []})) == 1
    assert "list of strings" in minimind.shown("qwen3", {"prompt": "Q", "completion": ["A", "B"]}, corpus=COMPLETION)


def test_without_a_template_nothing_is_lost_either(minimind):
    completions = [answer("A", train=False), answer("A", thinking="a"), answer("A", tool_calls=calls("Oslo"))]
    records = [{"prompt": "Q", "completion": [own]} for own in [*completions, answer("<think>a</think>A")]]
    untrained, thought, called, kept = minimind.encode("none", records, COMPLETION)
    assert "not to be learned" in untrained
    assert "allow_loss=[reasoning]" in thought
    assert "allow_loss=[calls]" in called
    assert isinstance(kept, list)


@pytest.mark.parametrize(
    ("corpus", "record"),
    [
        (None, [{"role": " user ", "content": "Q"}, {"role": "assistant", "text": "4", "tool_calls": []}]),
        (None, [{"role": "prompter", "content": "Q"}, answer(4, tool_calls=None)]),
        (ALPACA, {"instruction": "Q", "output": "4"}),
        (ALPACA, {"instruction": "Q", "input": "", "output": 4, "history": []}),
        (COMPLETION, {"prompt": json.dumps(talk("Q")), "completion": json.dumps([answer("4")])}),
        (COMPLETION, {"prompt": "Q", "completion": talk("Q", "4")}),
        (COMPLETION, {"prompt": "Q \n", "completion": talk("Q", "4")}),
    ],
)
def test_every_spelling_gives_the_same_row(minimind, corpus, record):
    keys = {"corpus": corpus} if corpus else {}
    assert minimind.shown("mistral-nemo", record, **keys) == minimind.shown("mistral-nemo", talk("Q", "4"))


@pytest.mark.parametrize("nothing", [False, 0, [], {}])
def test_an_empty_reasoning_of_any_type_is_no_reasoning(minimind, nothing):
    record = [*talk("Q"), answer("A", reasoning_content=nothing)]
    assert minimind.shown("qwen3", record) == minimind.shown("qwen3", talk("Q", "A"))


def test_parts_beside_a_field_of_the_wrong_type_reject_only_their_record(minimind):
    thought = [{"type": "thinking", "thinking": "a"}]
    assert "not text" in minimind.shown("qwen3", [*talk("Q"), answer(thought, reasoning_content=["b"])])
    call = [{"type": "tool_call", "value": json.dumps(calls("Oslo")[0])}]
    assert "a tool call has no" in minimind.shown("qwen3", [*talk("Q"), answer(call, tool_calls=1)])


def test_a_records_history_objects_and_variables(minimind):
    record = {"instruction": "R", "output": "[1]", "history": [["Q", "A"]]}
    assert minimind.shown("qwen2.5", record, corpus=ALPACA) == minimind.shown("qwen2.5", talk("Q", "A", "R", "[1]"))
    assert read_conversation(Record([{"role": "tool", "content": {"a": 1}}])).messages[0]["content"] == '{"a": 1}'
    record = {"messages": talk("Q", "A"), "chat_template_kwargs": {"enable_thinking": False}}
    assert "Reasoning Mode: /no_think" in minimind.shown("smollm3", record)[0]
    record = {"messages": talk("Q", "A"), "documents": [{"doc_id": 1, "text": "Quince"}]}
    assert "Quince" in minimind.shown("granite-3.3", record)[0]


def test_only_an_answer_may_spell_an_added_token_of_the_template(minimind):
    think, result = (minimind.spec.vocab[token] for token in ("<think>", "<tool_response>"))
    record = {"messages": talk("<think><tool_response>", "<think>a</think><tool_response>")}
    (((ids, mask),),) = minimind.encode(needs.shared("chat-templates/qwen3.jinja"), [record])
    assert (ids.count(think), ids.count(result), mask[ids.index(think)]) == (1, 0, 1)


def records_of(path):
    text = path.read_text()
    records = json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))
    if "instruction" in records[0]:
        return records, ALPACA
    field = next((name for name in ("messages", "conversations") if name in records[0]), None)
    return records, (("messages_field", field),) if field else COMPLETION


def outcomes(encoders, template, path, step):
    """Each record is kept, with every word of its answers under the mask, or something says why not."""
    records, corpus = records_of(path)
    records = records[::step]
    try:
        found = encoders.encode(template, records, corpus)
    except TokenizerError as error:
        assert "cannot be told for certain" in str(error)
        return Counter(refused=len(records))
    for record, rows in zip(records, found, strict=True):
        if not isinstance(rows, str) and corpus[0][0] == "messages_field":
            given = read_conversation(Record(record[corpus[0][1]]))
            pairs = (pair for ids, mask in rows for pair in zip(ids, mask, strict=True))
            learned = bracketed(encoders.spec, ids := [id for id, on in pairs if on], [0] * len(ids))
            for message in map(given.messages.__getitem__, given.trained):
                words = re.findall(r"\w+", f"{message['content']} {message.get('reasoning_content', '')}")
                assert all(word in learned for word in words if word != "think"), (template.name, path.name)
    return Counter("rejected" if isinstance(rows, str) else "kept" for rows in found)


@pytest.mark.parametrize("step", sweep([40, 3], quick=[40]))
def test_every_template_keeps_every_file_or_says_what_it_cannot(minimind, step):
    total = Counter()
    for template in sorted(needs.shared("chat-templates").glob("*.jinja")):
        for path in needs.shared("chat-data").glob("*.json*"):
            total += outcomes(minimind, template, path, step)
    assert total["kept"] > total["rejected"] > total["refused"]
