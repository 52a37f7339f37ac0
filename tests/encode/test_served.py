"""Each answer is trained on in the text that the served model would see and write."""

import itertools

import pytest

from tests.support import needs
from tests.support.talks import Encoders, answer, shown, talk, write

TWO_TURNS = talk("Q", "A", "R", "B")
# It writes `<think></think>` only in the last answer, unless it is in the mode "chat".
REWRITES = (
    "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}{% else %}Bot: "
    "{% if loop.last and mode != 'chat' %}<think></think>{% endif %}{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Bot: {% if mode != 'chat' %}<think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def minimind():
    return Encoders(needs.tokenizer("minimind"), "text")


@pytest.fixture
def rewriting(mill):
    (mill.folder / "t.jinja").write_text(REWRITES)
    mill.keys |= {"chat__template": mill.folder / "t.jinja", "corpus__messages_field": "messages"}
    return mill


def test_an_answer_follows_the_think_that_the_served_model_is_given(minimind):
    first, second = minimind.shown("qwen3.5", TWO_TURNS)
    assert first.endswith("assistant\n<think>\n[\n</think>\n\nA<|im_end|>]\n")
    assert "assistant\nA<|im_end|>" in second
    assert second.endswith("assistant\n<think>\n[\n</think>\n\nB<|im_end|>]\n")
    assert len(minimind.shown("qwen3.5", TWO_TURNS, turns="one")) == 1
    assert len(minimind.shown("qwen3.5", TWO_TURNS, train_on="all")) == 1


def test_only_templates_that_rewrite_give_more_rows(minimind):
    paths = needs.shared("chat-templates").glob("*.jinja")
    rewriting = {path.stem for path in paths if len(minimind.shown(path, TWO_TURNS)) > 1}
    assert rewriting == {"gpt-oss", "gpt-oss-tagged", "qwen3", "qwen3.5"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "glm-4.5", "gemma-4", "qwen2.5"])
@pytest.mark.parametrize("keys", [{}, {"thinking": "So."}])
def test_every_answer_of_a_conversation_with_calls_has_its_served_text(minimind, name, keys):
    call = answer(tool_calls=[{"name": "sky", "arguments": {}}], **keys)
    result = {"role": "tool", "name": "sky", "content": "Sleet"}
    turns = [*talk("Q"), call, result, answer("A", **keys), *talk("R"), answer("B", **keys)]
    tools = [{"name": "sky", "description": "Sky", "parameters": {"type": "object", "properties": {}}}]

    def trained_runs(messages, **options):
        """The ids from the start of a row to the end of each run of trained tokens."""
        path = needs.shared(f"chat-templates/{name}.jinja")
        (rows,) = minimind.encode(path, [{"messages": messages, "tools": tools}], **options)
        for ids, mask in rows:
            ends = [end for end, pair in enumerate(itertools.pairwise([*mask, 0]), 1) if pair == (1, 0)]
            yield from (ids[:end] for end in ends)

    served = [list(trained_runs(turns[:count], turns="one"))[-1] for count in (2, 4, 6)]
    assert sorted(trained_runs(turns)) == sorted(served)


def test_an_answer_is_trained_on_with_the_tools_that_a_later_question_takes_away(minimind):
    rows = minimind.shown("mistral-nemo", {"messages": TWO_TURNS, "tools": [{"name": "sky", "description": "Sky"}]})
    assert [row.partition("[/AVAILABLE_TOOLS]")[2] for row in rows] == [
        "[INST]Q[/INST][A<|im_end|>]",
        "[INST]R[/INST][B<|im_end|>]",
    ]


def test_each_answer_is_trained_on_with_the_system_message_where_the_served_model_has_it(minimind):
    rows = minimind.shown("mistral-nemo", {"system": "Be brief.", "messages": TWO_TURNS})
    assert [row.removeprefix("<|im_start|>") for row in rows] == [
        "[INST]Be brief.\n\nQ[/INST][A<|im_end|>]",
        "[INST]Q[/INST]A<|im_end|>[INST]Be brief.\n\nR[/INST][B<|im_end|>]",
    ]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        (
            "{{ m.content }}{{ '<end>' if not loop.last }}",
            "<user>Q<end><assistant>[A<end>]<user>R<end><assistant>[B<end>]",
        ),
        ("{{ m.content }}[e~[", "<user>Q[e~[<assistant>[A[e~[]<user>R[e~[<assistant>[B[e~[]"),
    ],
    ids=["no last end", "an end with an open bracket"],
)
def test_an_answer_is_trained_on_from_its_header_to_its_end(minimind, tmp_path, turn, expected):
    source = "{% for m in messages %}<{{ m.role }}>" + turn + "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    (tmp_path / "t").write_text(source)
    assert minimind.shown(tmp_path / "t", TWO_TURNS) == [expected]


def test_words_between_the_markers_of_every_answer_are_not_taken_for_a_tools_result(minimind, tmp_path):
    (tmp_path / "t").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ 'think<sep>say<sep>' if m.role == 'assistant' }}{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    turns = [*talk("Q"), answer(tool_calls=[{"name": "sky"}]), {"role": "tool", "content": "Sleet"}, answer("A")]
    (row,) = minimind.shown(tmp_path / "t", turns)
    assert row.endswith("<tool>Sleet<end><assistant>[think<sep>say<sep>A<end>]")


def test_the_statistics_count_the_added_tokens(rewriting):
    write(rewriting, TWO_TURNS, talk("Q", "A"))
    stats = rewriting.run().stats
    assert shown(rewriting) == [
        "<|user|>QBot: <think>[</think>A</s>]",
        "<|user|>QBot: A</s><|user|>RBot: <think>[</think>B</s>]",
        "<|user|>QBot: <think>[</think>A</s>]",
    ]
    in_one_row = rewriting.run(chat__turns="one", output__rebuild=True).stats
    assert stats["chat"]["added_tokens"] == stats["tokens"] - in_one_row["tokens"] > 0
    assert in_one_row["chat"]["added_tokens"] == 0


def test_a_records_mode_decides_its_rows(rewriting):
    write(rewriting, TWO_TURNS, {"messages": TWO_TURNS, "chat_template_kwargs": {"mode": "chat"}})
    rewriting.run()
    assert [row["row"] for row in rewriting.rows()] == [0, 0, 1]


def test_a_side_of_a_pair_stays_one_text(rewriting):
    write(rewriting, {"messages": talk("Q"), "chosen": TWO_TURNS[1:], "rejected": "No"})
    stats = rewriting.run(corpus__chosen_field="chosen", corpus__rejected_field="rejected").stats
    assert (stats["documents"], stats["records"]["rejected"]) == (1, 0)
