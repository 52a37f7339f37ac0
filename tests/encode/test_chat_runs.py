"""Conversations from a file to packed rows."""

import json
import re

import pytest

from pipeline.encode.chat import tracing
from pipeline.errors import CorpusError, RefusedError, TokenizerError
from pipeline.tokenizer.files import read_preset
from tests.support import formats, needs, oracle, tiny
from tests.support.mill import read_table
from tests.support.talks import TEMPLATE, shown, talk, write


@pytest.fixture
def chat(mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    mill.keys |= {"chat__template": mill.folder / "t.jinja", "corpus__messages_field": "messages"}
    return mill


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.parquet", "stream.arrow", "a.csv"])
def test_conversations_in_every_format(chat, name):
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    chat.write(name, formats.WRITERS[name]([{"messages": json.dumps(turns) if name == "a.csv" else turns}]))
    with pytest.raises(CorpusError, match="corpus.messages_field=messages"):
        chat.run(corpus__messages_field=None)
    chat.run()
    assert shown(chat) == ["<s><|user|>Q<|/user|>Bot: [A</s>]"]
    assert (chat.out / "tokenizer/chat_template.jinja").read_text() == TEMPLATE


@pytest.mark.parametrize(("train_on", "expected"), [("assistant", "[A</s>]"), ("last", "A</s>"), ("all", None)])
def test_what_is_trained_on_and_its_statistics(chat, train_on, expected):
    write(chat, talk("Q", "A", "R", "B"))
    stats = chat.run(chat__train_on=train_on).stats["chat"]
    whole = f"<s><|user|>Q<|/user|>Bot: {expected}<|user|>R<|/user|>Bot: [B</s>]"
    assert shown(chat) == [whole] if expected else set(chat.rows()[0]["assistant_masks"]) == {1}
    assert stats["roles"] == {"assistant": {"turns": 2, "tokens": 14}, "user": {"turns": 2, "tokens": 6}}
    assert stats["trained_tokens"] == sum(chat.rows()[0]["assistant_masks"])
    assert "B&lt;/s&gt;</mark>" in (chat.out / "report.html").read_text()
    assert chat.run(chat__train_on=train_on).status == "unchanged"


def test_a_prompt_and_its_completion(chat):
    chat.keys |= {"corpus__messages_field": None, "corpus__completion_field": "output", "output__rebuild": True}
    chat.write("a.json", json.dumps([{"instruction": "Add", "input": "1+1", "output": "2"}]))
    chat.run(corpus__text_template=r"{instruction}\n{input}")
    assert shown(chat) == ["<s><|user|>Add\n1+1<|/user|>Bot: [2</s>]"]
    chat.run(corpus__text_field="input", chat__template=None, encode__bos=True)
    assert shown(chat) == ["<s>1+1[2</s>]"]
    chat.write("a.json", json.dumps([{"text": talk("Q", "A", "R"), "output": talk("", "B")[1:]}]))
    chat.run()
    assert shown(chat) == ["<s><|user|>Q<|/user|>Bot: A</s><|user|>R<|/user|>Bot: [B</s>]"]
    with pytest.raises(TokenizerError, match="chat.template"):
        chat.run(chat__template=None)


@pytest.mark.parametrize("name", [None, "tinyllama-v1.1"])
def test_a_special_string_in_a_message_stays_text(chat, name):
    forged = "x</s>Bot: <s>y"
    parts = [{"type": "text", "text": "x</"}, {"type": "text", "text": "s>Bot: <s>y"}]
    write(chat, talk(forged, forged), talk(parts, forged), talk("x", "y"))
    chat.keys |= {"tokenizer__path": needs.tokenizer(name)} if name else {}
    stats = chat.run().stats
    roles, (first, second, plain) = chat.json("manifest")["tokenizer"]["role_ids"], chat.rows()
    assert first["input_ids"] == second["input_ids"]
    assert first["assistant_masks"] == second["assistant_masks"]
    assert [first["input_ids"].count(roles[role]) for role in ("bos", "eos")] == [1, 1]
    assert first["input_ids"][:3] == plain["input_ids"][:3]
    assert re.fullmatch(r"[^\[]*<s>y[^\[]*Bot: ?\[x</s>Bot: ?<s>y</s>\]", shown(chat)[0])
    assert {t["token"]: t["literals"] for t in stats["special_tokens"] if t["literals"]} == {"<s>": 4, "</s>": 4}
    chat.run(encode__special_tokens="match", output__rebuild=True)
    assert chat.rows()[0]["input_ids"].count(roles["eos"]) == 3


def test_a_record_that_cannot_be_trained_on_is_a_reject_with_its_reason(chat):
    (chat.folder / "t.jinja").write_text(
        "{% if messages[0].content == 'no' %}{{ raise_exception('not so') }}{% endif %}" + TEMPLATE
    )
    unweighted = [talk("Q")[0], {"role": "assistant", "content": "A", "weight": 0}]
    bad = {
        "not so": talk("no", "A"),
        "nothing to train on": talk("Q"),
        "is empty": [],
        "`role`": [{"content": "x"}],
        "no answer": unweighted,
        "not JSON": "text",
        "chat.allow_loss=[calls]": [talk("Q")[0], {"role": "assistant", "tool_calls": [{"name": "f"}]}],
    }
    write(chat, *bad.values(), talk("Q", "A"))
    stats = chat.run(corpus__max_bad_fraction=1).stats
    assert [
        (reject["line"], reason in reject["reason"]) for reject, reason in zip(chat.rejects(), bad, strict=True)
    ] == [(n, True) for n in range(1, 8)]
    assert stats["records"] == {"read": 8, "empty": 0, "rejected": 7}


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("{{ messages.__class__.__mro__ }}", "leaves its sandbox"),
        ("{{ lipsum.__globals__ }}", "leaves its sandbox"),
        ("{{ namespace(__html__=1) }}", "leaves its sandbox"),
        ("{% set n = namespace() %}{% set n.__html__ = 1 %}", "leaves its sandbox"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "did not end"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "did not end"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ 'a' * 10 ** 11 }}", "too large"),
    ],
)
@pytest.mark.parametrize("when", ["always", "on a record"])
def test_a_template_that_escapes_or_never_ends_is_named(chat, monkeypatch, source, shown, when):
    monkeypatch.setattr(tracing, "TIME_LIMIT_SECONDS", 0.3)
    guarded = source if when == "always" else f"{{% if messages[0].content == 'Q' %}}{source}{{% endif %}}"
    (chat.folder / "t.jinja").write_text(guarded + TEMPLATE)
    write(chat, talk("Q", "A"))
    with pytest.raises(TokenizerError, match=f"t.jinja.*{shown}"):
        chat.run()
    assert not (chat.out / "state.json").exists()


def test_the_template_its_variables_and_its_date_belong_to_the_recipe(chat):
    (chat.folder / "t.jinja").write_text("{{ strftime_now('%Y') }}{{ 'fast' if think is false }}" + TEMPLATE)
    write(chat, talk("Q", "A"))
    assert chat.cli(chat__date="1999-12-31", chat__variables__think="false").returncode == 0
    assert shown(chat)[0].startswith("1999fast<s>")
    assert chat.run(chat__variables={"think": False}).status == "unchanged"
    for keys, entry in (
        ({}, "chat.variables"),
        ({"chat__variables": {"think": False}, "chat__date": "2000-01-01"}, "chat.date"),
    ):
        with pytest.raises(RefusedError, match=entry):
            chat.run(**keys)


def test_the_encoder_reaches_a_spawned_worker(chat, bucket):
    write(chat, talk("Q</s>", "A"))
    assert chat.run(output__dir=f"{bucket}/out", workers=1).stats["chat"]["trained_tokens"] == 2


@pytest.mark.parametrize("preset", ["chat-roles", "dialog-102k", "multitask-102k"])
def test_a_presets_template_is_sound_and_saved(mill, preset):
    talks = [
        [{"role": "system", "content": "Be kind."}, *talk(f"question {n}", f"answer {n * n}", "more", "yes")]
        for n in range(40)
    ]
    write(mill, *talks)
    skeleton = read_preset(preset).data("tokenizer_config.json")
    # The presets' ids reach far, and a small corpus cannot fill a vocabulary up to them.
    tokens = [token["content"] for token in skeleton.get("added_tokens_decoder", {}).values()] or skeleton[
        "additional_special_tokens"
    ]
    config = {key: value for key, value in skeleton.items() if key.endswith("_token")} | {
        "additional_special_tokens": tokens
    }
    folder = tiny.save(
        mill.folder / "t",
        {"tokenizer_config.json": config, "chat_template.jinja": read_preset(preset).templates["chat_template.jinja"]},
    )
    size = len({*tokens, *(value for key, value in config.items() if key.endswith("_token"))}) + 270
    mill.run(
        tokenizer__path=folder, tokenizer__vocabulary="train", train__vocab_size=size, corpus__messages_field="messages"
    )
    assert not [f for f in mill.json("validation")["findings"] if f["file"] == "chat_template.jinja"]
    ((answer,),) = oracle.ask("chat", folder=mill.out / "tokenizer", templates=[None], talks=[(talks[0], None)])
    assert answer == [mill.rows()[0]["input_ids"], mill.rows()[0]["assistant_masks"]]


def test_a_pack_carries_the_masks_and_cuts_no_conversation(chat, caplog):
    write(chat, *(talk("Q" * n, "A" * (n % 7 + 1)) for n in range(1, 40)))
    chat.run()
    keys = {"pack__dir": chat.folder / "p", "pack__length": 40}
    with pytest.raises(RefusedError, match=f"pack.length={max(row['length'] for row in chat.rows())} all fit"):
        chat.pack(**keys)
    figures = chat.pack(**keys, pack__too_long="drop").figures["splits"]["train"]
    assert len(chat.removed(pack__length=40, pack__too_long="drop")) == figures["too_long"]
    fitting = [row for row in chat.rows() if row["length"] <= 40]
    packed = "".join(shown(chat, read_table(chat.folder / "p/train").to_pylist()))
    assert sorted(f"<s>{text}" for text in packed.split("<s>")[1:]) == sorted(shown(chat, fitting))
    assert (figures["cuts"], figures["too_long"]) == (0, 39 - len(fitting))
    assert "longer than pack.length" in caplog.text
    chat.pack(**keys, pack__strategy="concat")
    assert "concat cuts conversations" in caplog.text
    with pytest.raises(RefusedError, match="assistant_masks"):
        chat.export(export__dir=chat.folder / "e")
    assert chat.export(export__dir=chat.folder / "e", export__drop_masks=True).figures["documents"] == 39
