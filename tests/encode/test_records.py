"""Records that look right and would be trained on wrongly."""

import pytest

from pipeline.errors import CorpusError
from tests.support.talks import TEMPLATE, answer, shown, talk, write

PAIR = {
    "conversations": [{"from": "human", "value": "Q"}],
    "chosen": {"from": "gpt", "value": "Yes"},
    "rejected": {"from": "gpt", "value": "No"},
}


@pytest.fixture
def chat(mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    mill.keys |= {"chat__template": mill.folder / "t.jinja"}
    return mill


def test_the_advice_for_llama_factorys_pairs_works(chat):
    write(chat, PAIR)
    advice = "corpus.messages_field=conversations corpus.chosen_field=chosen corpus.rejected_field=rejected"
    with pytest.raises(CorpusError, match=advice):
        chat.run()
    keys = dict(setting.replace(".", "__").split("=") for setting in advice.split())
    chat.run(**keys)
    (row,) = chat.rows()
    parts = [chat.decode(row[f"{part}_ids"], skip_special_tokens=False) for part in ("prompt", "chosen", "rejected")]
    assert parts == ["<s><|user|>Q<|/user|>Bot: ", "Yes</s>", "No</s>"]


def test_a_pairs_prompt_is_advised_before_a_copy_of_its_chosen_side(chat):
    write(chat, {"prompt": "Q", "chosen": "Yes", "rejected": "No", "messages": talk("Q", "Yes")})
    with pytest.raises(CorpusError, match="corpus.text_field=prompt corpus.chosen_field=chosen"):
        chat.run()


def test_prompts_that_are_rendered_already_stop_the_run_and_the_remedy_works(chat):
    rendered = {"prompt": "<|user|>Q<|/user|>Bot: ", "completion": "A</s>"}
    plain = {"prompt": "Q", "completion": "A"}
    chat.keys |= {"corpus__text_field": "prompt", "corpus__completion_field": "completion"}
    write(chat, rendered, rendered, plain)
    with pytest.raises(CorpusError, match="chat.template=none and encode.special_tokens=match"):
        chat.run()
    chat.run(chat__template="none", encode__special_tokens="match", output__rebuild=True)
    assert shown(chat)[0].endswith("<|user|>Q<|/user|>Bot: [A</s>]")


RENDERED = "<|user|>Q<|/user|>Bot: "
SIDES = {"corpus__chosen_field": "chosen", "corpus__rejected_field": "rejected"}


@pytest.mark.parametrize(
    ("record_with", "keys"),
    [
        (
            lambda question: {"messages": [{"role": "system", "content": "Be brief."}, *talk(question, "A")]},
            {"corpus__messages_field": "messages"},
        ),
        (
            lambda question: {"prompt": talk(question), "completion": "A"},
            {"corpus__text_field": "prompt", "corpus__completion_field": "completion"},
        ),
        (lambda question: {"prompt": talk(question), "chosen": "Yes", "rejected": "No"}, SIDES),
        (lambda question: {"chosen": talk(question, "Yes"), "rejected": talk(question, "No")}, SIDES),
    ],
    ids=["messages", "a list as prompt", "a pair's prompt", "a pair without a prompt"],
)
def test_a_first_user_message_that_is_rendered_already_stops_the_run_and_the_remedy_works(chat, record_with, keys):
    write(chat, record_with(RENDERED))
    with pytest.raises(CorpusError, match="Take the markers out of the messages"):
        chat.run(**keys)
    write(chat, record_with("Q"))
    chat.run(**keys)
    (row,) = chat.rows()
    assert chat.decode(row["input_ids"], skip_special_tokens=False).count(RENDERED) == 1


def test_pairs_of_plain_strings_that_are_rendered_already_can_be_taken_as_they_are(chat):
    write(chat, {"prompt": RENDERED, "chosen": "Yes</s>", "rejected": "No</s>"})
    with pytest.raises(CorpusError, match="To take them as they are"):
        chat.run(**SIDES)
    chat.run(**SIDES, chat__template="none", encode__special_tokens="match", output__rebuild=True)
    (row,) = chat.rows()
    assert chat.decode(row["prompt_ids"], skip_special_tokens=False).endswith(RENDERED)


def test_a_few_prompts_may_start_with_a_marker(chat):
    write(chat, {"prompt": "<|user|> means what?", "completion": "A"}, {"prompt": "Q", "completion": "A"})
    assert chat.run(corpus__text_field="prompt", corpus__completion_field="completion").stats["documents"] == 2


def test_an_answer_needs_a_question(chat):
    task = {"role": "system", "content": "Greet."}
    write(
        chat,
        talk(None, "A"),
        [{"from": "human", "value": None}, {"from": "gpt", "value": "A"}],
        [task, *talk(None, "A")],
        talk("Q", "A", " ", "B"),
        talk([], "A"),
        [task, *talk("", "A")],
        [*talk("Q"), answer("Wrong", loss=False), *talk("R"), answer("Right", loss=True)],
    )
    chat.run(corpus__messages_field="messages", corpus__max_bad_fraction=1)
    reasons = [reject["reason"] for reject in chat.rejects()]
    assert reasons[:3] == ["a question's content is null"] * 3
    assert ["empty question" in reason for reason in reasons[3:]] == [True, True]
    assert shown(chat)[1] == "<s><|user|>Q<|/user|>Bot: Wrong</s><|user|>R<|/user|>Bot: [Right</s>]"
