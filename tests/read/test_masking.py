"""Personal data is replaced before it is encoded, and is then in no file."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import ConfigError, RefusedError
from pipeline.read import masking
from pipeline.read.personal import KINDS, anchors, find_personal, pattern_of
from tests.support import formats, needs
from tests.support.mill import contents
from tests.support.talks import TEMPLATE, shown, talk, write

pytestmark = pytest.mark.long

ALL = ["email", "ip", "phone", "card"]
MASKED = {
    "a.b+c@mail.example.org": "email@example.com",
    "93.184.216.34": "192.0.2.1",
    "2606:2800:220:1::25c8": "192.0.2.1",
    "+44 20 7946 0958": "+1-202-555-0100",
    "(212) 555-0187": "+1-202-555-0100",
    "4111 1111 1111 1111": "0000 0000 0000 0000",
    "378282246310005": "0000 0000 0000 0000",
}
SPARED = (
    "git@github.com:a/b logo@2x.png 10.0.0.200 1.2.3.4 1.93.184.216.34 2125550187 "
    "4111 1111 1111 1112 978-212-555-0187-3 12:30:45"
)


@pytest.mark.parametrize("frame", ["{}", "见{}。", "some words " * 90 + "({}), and\n" + "more " * 90])
def test_each_kind_is_replaced_and_what_only_looks_like_it_is_spared(mill, frame):
    mill.write("a.jsonl", [frame.format(text) for text in (*MASKED, SPARED)])
    assert mill.run(corpus__mask=ALL).stats["masked"] == {"card": 2, "email": 1, "ip": 2, "phone": 2}
    assert mill.texts() == [frame.format(text) for text in (*MASKED.values(), SPARED)]
    with pytest.raises(RefusedError, match="corpus.mask_with.ip"):
        mill.run(corpus__mask=["email"])


def test_other_digits_or_accents_hide_nothing(mill):
    masked = {
        "+33 1 42 68 53 00 75008 Paris": "+1-202-555-0100 75008 Paris",
        "+33\xa01\xa042\xa068\xa053\xa000": "+1-202-555-0100",
        "+1 212 555 0187 4111 1111 1111 1111": "+1-202-555-0100 0000 0000 0000 0000",
        "+44 20 7946 0958 212-555-0188": "+1-202-555-0100 +1-202-555-0100",
        "(+44) 20 7946 0958": "+1-202-555-0100",
        "+49 30/1234567": "+1-202-555-0100",
        "(212) 555 0187, 212.555.0187": "+1-202-555-0100, +1-202-555-0100",
        "4111\xa01111\xa01111\xa01111": "0000 0000 0000 0000",
        "415-555-2671x12": "+1-202-555-0100x12",
        "order 2024 4111 1111 1111 1111": "order 2024 0000 0000 0000 0000",
        "müller@münchen.de, josé@corp.com": "email@example.com, email@example.com",
        "_bob@corp.com_ a@b.c_d": "email@example.com_ a@b.c_d",
    }
    mill.write("a.jsonl", list(masked))
    mill.run(corpus__mask=ALL)
    assert mill.texts() == list(masked.values())


CODE = [
    "+@pytest.fixture",
    '-@app.post("/")',
    "+@click.group",
    "q@k.transpose(-2, -1)",
    "attn@v.to(device)",
    "x@self.data",
    "getty@tty1.service",
    "+3.14159265358",
    "+3.1612345678",
    "x = +1.4142135623",
    "+2147483647",
    "+2023-01-15 12",
    "999-999-9999",
    "Chrome/120.0.0.0 Safari/537.36",
    "Edg/119.0.45.97",
    "Version=40.1.2.3",
    "(X11; rv:109.0.0.0)",
]
CONFIRMED = {
    "+ann@mail.org": "+email@example.com",
    "ann@mail.de(Ann Lee), bob@mail.xn--p1ai": "email@example.com(Ann Lee), email@example.com",
    "ann@mail.de.Thanks ann@mail.orgPhone": "email@example.com.Thanks email@example.comPhone",
    "212\u2011555\u20110187": "+1-202-555-0100",
    "+44\u201120\u20117946\u20110958": "+1-202-555-0100",
    "(212)\xa0555\u20130187": "+1-202-555-0100",
    "+44 (0)20 7946 0958": "+1-202-555-0100",
    "Registrant Phone: +1.4155552671": "Registrant Phone: +1-202-555-0100",
    "4111\u20111111\u20111111\u20111111": "0000 0000 0000 0000",
    "https://who.is/Lookup/93.184.216.34": "https://who.is/Lookup/192.0.2.1",
    "DIRECT/93.184.216.34": "DIRECT/192.0.2.1",
}


def test_a_candidate_is_replaced_only_if_it_really_is_of_its_kind(mill):
    mill.write("a.jsonl", [*CODE, *CONFIRMED])
    mill.run(corpus__mask=ALL)
    assert mill.texts() == [*CODE, *CONFIRMED.values()]


def test_only_a_real_host_of_a_kept_url_is_spared(mill):
    values = ["tel://+442079460958", "212-555-0187/212-555-0188", "93.184.216.34/24", "//ann@mail.org"]
    mill.write("a.jsonl", formats.lines({"text": "text", "link": value} for value in values))
    mill.run(corpus__mask=ALL, corpus__keep_fields=["link"])
    stored = [row["link"].partition("#masked-id:")[0] for row in mill.rows()]
    assert stored == ["tel://+1-202-555-0100", "+1-202-555-0100/+1-202-555-0100", "192.0.2.1/24", "//mail.org"]


def test_kept_values_that_an_earlier_release_masked_stop_a_selection_until_a_refresh(mill, monkeypatch):
    records = [{"text": "a", "by": "ann@mail.org", "url": "http://93.184.216.34/"}, {"text": "b", "by": "bob"}]
    mill.write("a.jsonl", formats.lines(records))
    mill.keys |= {"corpus__mask": ALL, "corpus__keep_fields": ["by", "url"]}
    with monkeypatch.context() as earlier:
        earlier.setattr(masking, "REVISION", 1)
        earlier.setattr(masking, "mask_kept", lambda value, mask: mask(value))
        mill.run()
    (mill.folder / "list").write_text("93.184.216.34")
    selections = [{"select__where": ["by != ann@mail.org"]}, {"select__blocked_domains": mill.folder / "list"}]
    groupings = [
        {"select__validation_fraction": 0.5, "select__split_by": "by"},
        {"select__dedup": "exact", "select__dedup_by": "by"},
    ]
    for keys in selections + groupings:
        with pytest.raises(ConfigError, match="Refresh the output"):
            mill.select(**keys)
    mill.run()
    assert [mill.select(**keys).sources[0].considered for keys in groupings] == [2, 2]
    assert [[row["row"] for row in mill.removed(**keys)] for keys in selections] == [[0], [0]]


def test_a_run_without_masking_does_not_import_the_libraries_that_confirm(mill):
    needs.costly("start other programs")
    mill.write("a.jsonl", ["Call +44 20 7946 0958, or write to ann@mail.de."])

    def imported(**keys):
        command = [sys.executable, "-X", "importtime", "-m", "pipeline", "run", *mill.words(**keys)]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return set(re.findall(r"\b(phonenumbers|tlds)$", log, re.MULTILINE))

    assert imported() == set()
    assert imported(corpus__mask="[email,phone]", output__rebuild=True) == {"phonenumbers", "tlds"}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=40)
@given(data=st.data())
def test_whatever_a_pattern_finds_has_an_anchor_and_a_hint(name, data):
    text = data.draw(st.from_regex(re.compile(KINDS[name].pattern, re.ASCII), fullmatch=True))
    for _, start, end in find_personal(pattern_of([name]), text):
        assert len(anchors(np.frombuffer(text[start:end].encode(), np.uint8)))
        assert re.search(KINDS[name].hint, text[start:end], re.ASCII)


def test_a_special_token_in_the_replacement_is_the_token_and_in_a_document_is_text(mill):
    mill.write("a.jsonl", ["<|user|> wrote to ann@example.org"])
    done = mill.cli(corpus__mask="email", corpus__mask_with__email="<|user|>someone")
    assert mill.texts() == ["<|user|> wrote to <|user|>someone"], done.stderr
    (marker,) = (token for token in mill.json("stats")["special_tokens"] if token["token"] == "<|user|>")
    assert (mill.rows()[0]["input_ids"].count(marker["id"]), marker["inserted"], marker["literals"]) == (1, 1, 1)


def test_messages_and_calls_are_masked_whatever_escape_stands_before(mill):
    (mill.folder / "t.jinja").write_text(
        TEMPLATE.replace("Bot: {{ m.content }}", "Bot: {{ m.content }}{{ m.get('tool_calls', '')|tojson }}")
    )
    call = {"name": "f", "arguments": json.dumps({"to": "x\nann@example.org"})}
    write(mill, [*talk("</s>\n93.184.216.34"), {"role": "assistant", "tool_calls": [call]}])
    keys = {"chat__template": mill.folder / "t.jinja", "corpus__messages_field": "messages"}
    mill.run(**keys, corpus__mask=ALL, corpus__mask_with={"ip": "<s>"})
    assert "</s>\n<s><|/user|>" in shown(mill)[0]
    assert "x\\nemail@example.com" in shown(mill)[0]
    roles = mill.json("manifest")["tokenizer"]["role_ids"]
    assert [mill.rows()[0]["input_ids"].count(roles[role]) for role in ("bos", "eos")] == [2, 1]


def test_json_in_a_message_keeps_its_layout_its_numbers_and_all_its_members(mill):
    (mill.folder / "t.jinja").write_text(TEMPLATE)
    original = '{\n "ann@corp.com": 1e3,\n "bob@corp.com" : [1.10, "\\u00e9", 5500005555555559.0]\n}'
    write(mill, talk("Q", original))
    mill.run(chat__template=mill.folder / "t.jinja", corpus__messages_field="messages", corpus__mask=ALL)
    masked = '{\n "email@example.com": 1e3,\n "email@example.com (2)" : [1.10, "\\u00e9", "0000 0000 0000 0000"]\n}'
    assert masked in shown(mill)[0]


def test_no_file_has_a_masked_string_and_its_id_can_still_be_purged(mill):
    secret = "zanzibar@quuxly.org"
    records = [{"id": secret, "url": f"mailto:{secret}", "text": f"<|endoftext|> {secret} " * 99}, {secret: 1}]
    mill.write("a.jsonl", formats.lines([*records, {"id": "other", "text": "other words"}]))
    mill.keys |= {"tokenizer__path": None, "tokenizer__preset": "byte-bpe", "train__vocab_size": 270}
    mill.keys |= {"corpus__mask": ["email"], "corpus__keep_fields": ["url"], "corpus__max_bad_fraction": 1}
    mill.run()
    assert not [name for name, data in contents(mill.out).items() if b"zanz" in data or b"quux" in data]
    (mill.folder / "ids").write_text(secret)
    assert mill.purge(corpus__blocklist=mill.folder / "ids").matched == 1
    assert len(mill.rows()) == 1
