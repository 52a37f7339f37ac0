"""Reasoning in any spelling is trained on once, as the model spells it."""

import pytest

from tests.support import needs
from tests.support.talks import Encoders, answer, talk

SPELLINGS = [
    answer("<think>\nAdd.\n</think>\n\nFour"),
    answer("<think>Add.</think>Four"),
    answer("Add.\n</think>\n\nFour"),
    answer("Four", reasoning_content="Add."),
    answer("Four", thinking="Add."),
    answer("Four", reasoning="Add."),
    answer("<think>Add.</think> Four", reasoning_content="Add."),
    answer([{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "Four"}]),
    answer([{"type": "thinking", "thinking": [{"type": "text", "text": "Add."}]}, {"type": "text", "text": "Four"}]),
]
STRIPS = "{{ m.content.split('</think>')[-1] }}"
IN_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '(T)' + p.thinking + '(/T)' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def minimind():
    return Encoders(needs.tokenizer("minimind"), "text")


def template_with(folder, body, other="{{ m.content }}"):
    """A template that writes `body` for an answer."""
    path = folder / "t.jinja"
    path.write_text(
        "{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>" + body + "<|end|>"
        "{% else %}<|user|>" + other + "{% endif %}{% endfor %}{% if add_generation_prompt %}<|bot|>{% endif %}"
    )
    return path


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen3", "assistant\n[<think>\nAdd.\n</think>\n\nFour<|im_end|>]\n"),
        ("qwen3.5", "assistant\n<think>\n[Add.\n</think>\n\nFour<|im_end|>]\n"),
        ("smollm3", "assistant\n[<think>\nAdd.\n</think>\n\nFour<|im_end|>]\n"),
        ("seed-oss", "[<seed:think>Add.</seed:think>\nFour<seed:eos>]"),
        ("gemma-4", "model\n<|channel>thought\n[Add.\n<channel|>Four<turn|>]\n"),
        ("gpt-oss", "analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>Four<|return|>]"),
        ("apertus", "[<|inner_prefix|>Add.<|inner_suffix|>Four<|assistant_end|>]"),
        ("deepseek-r1-distill", "Q<｜Assistant｜><think>\n[Add.\n</think>\n\nFour<｜end▁of▁sentence｜>]"),
        ("deepseek-v3.1", "Q<｜Assistant｜><think>[Add.</think>Four<｜end▁of▁sentence｜>]"),
    ],
)
def test_every_spelling_gives_the_models_own(minimind, name, end):
    for spelling in SPELLINGS:
        (row,) = minimind.shown(name, [*talk("Q"), spelling])
        assert row.endswith(end), spelling


def test_every_shared_template_gives_one_row_for_all_spellings(minimind):
    for path in needs.shared("chat-templates").glob("*.jinja"):
        first, *others = (minimind.shown(path, [*talk("Q"), spelling]) for spelling in SPELLINGS)
        assert others == [first] * len(others), path.name
        assert first[0].count("Add.") == 1, path.name


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("<think>{{ m.reasoning_content }}</think>{{ m.content }}", "<think>Add.</think>Four"),
        ("<think></think>{{ m.content }}", "<think>Add.</think>Four"),
        ("</think>{{ m.content }}", "<think>Add.</think>Four"),
        ("<think>\n\n</think>\n{{ m.content }}", "<think>\nAdd.\n</think>\nFour"),
        ("{{ m.content }}", "<think>\nAdd.\n</think>\n\nFour"),
        ("<think>\n{{ m.content }}", "<think>\nAdd.\n</think>\n\nFour"),
        (STRIPS, "<think>\nAdd.\n</think>\n\nFour"),
        ("<think></think>" + STRIPS, "<think>Add.</think>Four"),
        ("({{ m.reasoning_content + '' }}){{ m.content }}", "(Add.)Four"),  # it fails without that key
        (IN_PARTS, "(T)Add.(/T)Four"),
    ],
)
def test_a_template_is_handed_the_form_that_it_writes(minimind, tmp_path, body, expected):
    path = template_with(tmp_path, body)
    for spelling in SPELLINGS:
        assert minimind.shown(path, [*talk("Q"), spelling]) == [f"<|user|>Q<|bot|>[{expected}<|end|>]"]


def test_empty_tags_are_filled_only_in_the_answer_that_is_being_written(minimind, tmp_path):
    turns = [*talk("Q"), answer("A", thinking="Same"), *talk("R"), answer("B", thinking="Same")]
    assert minimind.shown(template_with(tmp_path, "<think></think>{{ m.content }}"), turns) == [
        "<|user|>Q<|bot|>[<think>Same</think>A<|end|>]",
        "<|user|>Q<|bot|><think></think>A<|end|><|user|>R<|bot|>[<think>Same</think>B<|end|>]",
    ]


def test_a_template_that_strips_reasoning_gives_each_answer_a_row_with_its_own(minimind, tmp_path):
    turns = [*talk("Q"), answer("A", thinking="First"), *talk("R"), answer("B", thinking="Second")]
    assert minimind.shown(template_with(tmp_path, STRIPS), turns) == [
        "<|user|>Q<|bot|>[<think>\nFirst\n</think>\n\nA<|end|>]",
        "<|user|>Q<|bot|>A<|end|><|user|>R<|bot|>[<think>\nSecond\n</think>\n\nB<|end|>]",
    ]


@pytest.mark.parametrize("name", ["llama-3.1", "hermes-3-tool-use", "mistral-nemo", "mistral-small-3.2"])
def test_reasoning_is_trained_on_before_a_call_that_a_template_writes_alone(minimind, name):
    call = answer(tool_calls=[{"name": "sky", "arguments": {"city": "Oslo"}}], thinking="Ask.")
    first, second = minimind.shown(name, [*talk("Q"), call, {"role": "tool", "content": "Sleet"}, answer("Wet.")])
    _, _, after_reasoning = first.partition("[<think>\nAsk.\n</think>\n\n")
    assert "Oslo" in after_reasoning
    assert "Ask." not in second


def test_answers_with_and_without_reasoning_are_all_given_as_blocks(minimind):
    (row,) = minimind.shown("apertus", [*talk("Q", "A", "R"), answer("B", thinking="So.")])
    assert "<|assistant_start|>[A<|assistant_end|>]" in row
    assert row.endswith("[<|inner_prefix|>So.<|inner_suffix|>B<|assistant_end|>]")


def test_reasoning_outside_the_generation_tags_is_trained_on_too(minimind, tmp_path):
    body = "<think>{{ m.reasoning_content }}</think>{% generation %}{{ m.content }}{% endgeneration %}"
    path = template_with(tmp_path, body)
    assert minimind.shown(path, [*talk("Q"), SPELLINGS[0]]) == ["<|user|>Q<|bot|>[<think>Add.</think>Four]<|end|>"]
    assert minimind.shown(path, talk("Q", "Four")) == ["<|user|>Q<|bot|><think></think>[Four]<|end|>"]


def test_a_system_prompt_keeps_its_parts_of_reasoning_in_place(minimind, tmp_path):
    parts = [{"type": "text", "text": "Like "}, {"type": "thinking", "thinking": "so"}, {"type": "text", "text": "."}]
    turns = [{"role": "system", "content": parts}, *talk("Q", "A")]
    (row,) = minimind.shown(template_with(tmp_path, IN_PARTS, IN_PARTS), turns)
    assert row.startswith("<|user|>Like (T)so(/T).<|user|>Q")


@pytest.mark.parametrize("text", ["Close it with </think> then.", "Write <think>so</think> first.", "Use `</think>`."])
def test_an_answer_about_the_tags_is_not_reasoning(minimind, text):
    assert minimind.shown("qwen2.5", talk("Q", text))[0].endswith(f"[{text}<|im_end|>]\n")


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"])
def test_empty_tags_in_the_text_are_written_once(minimind, name):
    (row,) = minimind.shown(name, talk("Q", "<think>\n\n</think>\n\nA"))
    assert row.endswith("assistant\n[<think>\n\n</think>\n\nA<|im_end|>]\n")


def test_a_mode_that_the_system_prompt_chooses_does_not_double_the_tags(minimind):
    (row,) = minimind.shown("smollm3", [{"role": "system", "content": "/no_think"}, *talk("Q"), SPELLINGS[0]])
    assert row.count("<think>") == 1


def test_the_indentation_of_an_answer_stays(minimind):
    assert "</think>\n\n    pass" in minimind.shown("qwen2.5", talk("Q", "<think>a</think>\n\n    pass"))[0]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (answer("<think>a</think>A", thinking="b"), "two different reasonings"),
        (answer([{"type": "thinking", "thinking": "a"}], reasoning_content="b"), "two different reasonings"),
        (answer("<think>\nFirst I"), "cut off"),
    ],
)
def test_reasoning_that_is_unclear_is_rejected(minimind, message, reason):
    assert reason in minimind.shown("qwen3", [*talk("Q"), message])
