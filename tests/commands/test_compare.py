"""`compare.tokenizers` measures candidates on one fair sample, and gives the figures that a run would."""

import json
import os

import pytest

from pipeline import arrays
from pipeline.commands.comparing import sample
from pipeline.commands.comparing.scripts import scripts_of
from pipeline.errors import ConfigError, TokenizerError
from tests.support import formats, needs, tiny
from tests.support.browser import SCRIPT, opened
from tests.support.mill import cli, contents

T, C = "tokenizer.json", "tokenizer_config.json"
RECORDS = [
    {"language": "en", "text": "The other one is in the\n\n    inner garden."},
    {"language": "en", "text": "the the the"},
    {"language": "el", "text": "Καλημέρα κόσμε, the  end"},
    {"language": "zh", "text": "你好世界"},
    {"language": f"{SCRIPT}\x1b[1m", "text": f"Quick jumpy fox vows {SCRIPT}\x1b[1m"},
    {"text": "12345"},
]


@pytest.fixture
def candidates(mill):
    """Three tokenizers: the tiny one, one with a further merge for Greek, and one that lowers the case."""
    greek = tiny.files()
    greek[T]["added_tokens"][-1]["id"] += 1
    greek[T]["model"]["vocab"]["Î¼"] = len(greek[T]["model"]["vocab"])
    greek[T]["model"]["merges"].append(["Î", "¼"])
    lower = tiny.files()
    lower[T]["normalizer"] = {"type": "Lowercase"}
    variants = {"plain": tiny.files(), "greek": greek, "lower": lower}
    folders = [str(tiny.save(mill.folder / name, files)) for name, files in variants.items()]
    mill.keys["compare__tokenizers"] = folders
    return folders


def groups_of(output):
    return {group["name"]: group for group in output["groups"]}


def compare_on_the_command_line(mill, candidates, *keys):
    return cli("compare", f"compare.tokenizers=[{','.join(candidates)}]", f"corpus.path={mill.corpus}", *keys)


def test_a_corpus_that_fits_gets_the_figures_of_a_run(mill, candidates):
    long_document = {"language": "en", "text": "in the garden\n" * 5000}
    mill.write("a.jsonl", formats.lines([*RECORDS, long_document]))
    before = contents(mill.folder)
    sampled = mill.compare(compare__by="language").outputs
    assert contents(mill.folder) == before
    assert [output["dir"] for output in sampled] == candidates

    outputs = [f"{folder}-out" for folder in candidates]
    for folder, output in zip(candidates, outputs, strict=True):
        mill.run(tokenizer__path=folder, output__dir=output, corpus__keep_fields=["language"])
    full = mill.compare(compare__tokenizers=[], compare__dirs=outputs, compare__by="language").outputs
    only_for_candidates = {"dir", "snapshot", "groups", "sample_bytes", "corpus_bytes", "examples"}
    for candidate, output in zip(sampled, full, strict=True):
        assert candidate.keys() == output.keys()
        for key in candidate.keys() - only_for_candidates:
            assert candidate[key] == output[key], key
        not_counted = {"tokens_per_word": None, "whitespace_share": None}
        assert [group | not_counted for group in candidate["groups"]] == output["groups"]


def test_the_figures_of_a_group(mill, candidates):
    mill.write("a.jsonl", formats.lines(RECORDS))
    plain, greek, lower = (groups_of(output)["el"] for output in mill.compare(compare__by="language").outputs)
    # 13 Greek letters of two bytes, of which two are μ. Then " ", ",", " the", " ", " ", "e", "n", "d" and EOS.
    assert (plain["tokens"], greek["tokens"]) == (35, 33)
    assert plain["tokens_per_word"] == 35 / 4
    assert plain["whitespace_share"] == 3 / 35
    assert (plain["over_best"], greek["over_best"]) == (2 / 33, 0)
    assert plain["text_lost"] == 0
    assert lower["text_lost"] > 0


def test_documents_are_grouped_by_script_by_default(mill, candidates):
    mill.write("a.jsonl", formats.lines(RECORDS))
    result = mill.compare()
    assert result.by == "script"
    documents = {name: group["documents"] for name, group in groups_of(result.outputs[0]).items()}
    assert documents == {"Latin": 3, "Greek": 1, "Han": 1, "(no letters)": 1}


def test_the_script_of_a_text():
    expected = {
        "déjà vu": "Latin",
        "ＦＵＬＬ ｗｉｄｔｈ": "Latin",
        "Привет, Bob": "Cyrillic",
        "مرحبا": "Arabic",
        "नमस्ते": "Devanagari",
        "สวัสดี": "Thai",
        "안녕하세요": "Hangul",
        "我喜欢用 Python 写程序": "Han",
        "東京都の天気予報です": "Japanese",
        "カタカナ": "Japanese",
        "ᱚᱞ ᱪᱤᱠᱤ": "Ol Chiki",
        "12 + 3 🙂 @[`{": "(no letters)",
        "": "(no letters)",
    }
    assert scripts_of(arrays.strings(list(expected))) == list(expected.values())


@pytest.mark.parametrize(
    ("by", "names"),
    [
        ("meta.year", {"2020", "2021", "(none)"}),
        ("source", {"web", "(none)"}),  # a field of the records comes before the file
        ("id", {"a", "b", "(none)"}),
        ("folder", {"x", "y"}),
        ("script", {"Latin"}),
    ],
)
def test_any_field_can_group(mill, candidates, by, names):
    records = [
        {"id": "a", "text": "one", "source": "web", "meta": {"year": 2020}},
        {"id": "b", "text": "two", "meta": {"year": 2021}},
    ]
    mill.write("x/a.jsonl", formats.lines(records))
    mill.write("y/b.txt", "three")
    assert groups_of(mill.compare(compare__by=by).outputs[0]).keys() == names


def test_without_such_a_field_source_is_the_file(mill, candidates):
    mill.write("a.jsonl", ["one"])
    mill.write("b.csv", "text\ntwo\n")
    assert groups_of(mill.compare(compare__by="source").outputs[0]).keys() == {"a.jsonl", "b.csv"}
    with pytest.raises(ConfigError, match="No record of the sample has the field langauge"):
        mill.compare(compare__by="langauge")


def test_the_smallest_of_too_many_groups_are_joined(mill, candidates, monkeypatch):
    monkeypatch.setattr(sample, "MAX_GROUPS", 3)
    mill.write("a.jsonl", formats.lines([{"url": "u" * 100 + str(n), "text": "a" * n} for n in range(1, 6)]))
    groups = groups_of(mill.compare(compare__by="url").outputs[0])
    assert {name[-8:]: group["text_bytes"] for name, group in groups.items()} == {
        "uuuuuuu5": 5,
        "uuuuuuu4": 4,
        "(others)": 6,
    }


def test_the_sample_of_a_sorted_file_is_fair_and_seeded(mill, candidates):
    languages = ["en"] * 6000 + ["fr"] * 3000 + ["zh"] * 1000
    records = [{"language": language, "text": f"{number:0100}"} for number, language in enumerate(languages)]
    mill.write("a.jsonl", formats.lines(records))

    def draw(**keys):
        keys |= {"compare__tokenizers": candidates[:1], "compare__sample_mb": 0.2}
        return mill.compare(compare__by="language", **keys).outputs[0]

    output = draw()
    assert 190_000 < output["text_bytes"] <= 200_000
    assert (output["sample_bytes"], output["corpus_bytes"]) == (output["text_bytes"], 1_000_000)
    shares = [group["documents"] / output["documents"] for group in output["groups"]]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert draw(workers=1) == output
    assert draw(compare__seed=1)["groups"] != output["groups"]


def test_the_keys_of_the_corpus_apply(mill, candidates):
    records = [{"id": "gone", "body": "a secret text"}, {"id": "kept", "body": "write to jo@corp.net"}]
    mill.write("a.jsonl", formats.lines(records))
    mill.write("b.jsonl", formats.lines([{"body": "excluded"}]))
    (mill.folder / "ids").write_text("gone")
    keys = {"corpus__text_field": "body", "corpus__exclude": ["b.*"], "corpus__blocklist": mill.folder / "ids"}
    masking = {"corpus__mask": ["email"], "corpus__mask_with": {"email": "X"}}
    output = mill.compare(**keys, **masking, encode__eos=False).outputs[0]
    assert (output["documents"], output["text_bytes"], output["special_inserted"]) == (1, len("write to X"), 0)
    assert output["examples"][-1]["text"] == "write to X"


def test_conversations_are_counted_with_their_template(mill, candidates):
    template = mill.folder / "chat.jinja"
    template.write_text("{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}")
    messages = [{"role": "user", "content": "Καλημέρα"}, {"role": "assistant", "content": "κόσμε"}]
    mill.write("a.jsonl", formats.lines([{"messages": messages}]))
    keys = {"corpus__messages_field": "messages", "chat__template": template, "chat__train_on": "all"}
    (group,) = mill.compare(**keys).outputs[0]["groups"]
    assert (group["name"], group["tokens"]) == ("Greek", mill.run(**keys).tokens)


def without_model(files):
    files[T]["model"].update(vocab={}, merges=[])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "does not exist"),
        (lambda files: files.update({T: "{"}), "tokenizer.json"),
        (lambda files: files.pop(T), "It has no vocabulary"),
        (without_model, "It has no vocabulary"),
        (lambda files: files[T]["model"]["merges"].append(["no", "such"]), "does not load"),
    ],
)
def test_a_candidate_that_does_not_load_is_named(mill, candidates, change, message):
    mill.write("a.jsonl", ["text"])
    broken, page = mill.folder / "broken", mill.folder / "r.html"
    if change:
        files = tiny.files()
        change(files)
        tiny.save(broken, files)
    with pytest.raises(TokenizerError, match=message) as caught:
        mill.compare(compare__tokenizers=[candidates[0], str(broken)], compare__report=page)
    assert caught.value.message.startswith(f"The candidate {broken} cannot be used.")
    assert "validate compare.tokenizers" not in caught.value.remedy
    assert not page.exists()


def test_a_preset_must_be_trained_before_it_is_a_candidate(mill):
    mill.write("a.jsonl", ["text"])
    with pytest.raises(TokenizerError, match="Run `tokenmill train tokenizer=chat-roles`"):
        mill.compare(compare__tokenizers=["chat-roles"])


def test_candidates_and_outputs_are_not_mixed(mill, candidates):
    with pytest.raises(ConfigError, match="Give one of them"):
        mill.compare(compare__dirs=["out"])


def test_each_line_is_shown_as_each_candidate_cuts_it(mill, candidates):
    mill.write("a.jsonl", ["the μη μη"])
    plain, greek, _ = mill.compare().outputs
    assert [example["title"] for example in plain["examples"]] == ["Code", "Numbers", "Greek"]
    for example in plain["examples"]:
        assert "".join(piece["text"] for piece in example["pieces"]) == example["text"]
    pieces = [(piece["text"], piece["tokens"]) for piece in greek["examples"][-1]["pieces"]]
    assert pieces == [("t", 1), ("he", 1), (" ", 1), ("μ", 1), ("η", 2), (" ", 1), ("μ", 1), ("η", 2)]


def test_the_terminal_leads_with_the_table(mill, candidates):
    mill.write("a.jsonl", formats.lines(RECORDS))
    done = compare_on_the_command_line(mill, candidates, "compare.by=language", "corpus.text_field=text", "workers=1")
    assert "no effect" not in done.stderr
    lines = done.stdout.splitlines()
    assert lines[0].startswith("How many more tokens each needs than the best, in the whole corpus")
    assert lines[1].split() == ["language", "text", "plain", "greek", "lower", "!"]
    assert ["el", "37", "B", "+6.1%", "*", "best", "+6.1%", "!"] in [line.split() for line in lines]
    assert "│μ│" in done.stdout
    assert "\x1b" not in done.stdout
    result = json.loads(compare_on_the_command_line(mill, candidates, "format=json").stdout)
    assert len(result["outputs"]) == 3


def test_the_keys_of_a_corpus_have_no_effect_on_outputs(mill):
    mill.write("a.jsonl", ["text"])
    mill.run()
    assert "no effect without compare.tokenizers: corpus.path" in cli("compare", mill.out, "corpus.path=x").stderr


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_shows_every_candidate(mill, candidates, width):
    mill.write("a.jsonl", formats.lines(RECORDS))
    for number in range(7):
        candidates.append(str(mill.folder / f"an-organization--a-long-name-of-a-model-{number}"))
        os.symlink(candidates[0], candidates[-1])
    page = mill.folder / "r.html"
    mill.compare(compare__by="language", compare__report=page)
    with opened(page, width) as shown:
        assert shown.locator("section").first.get_attribute("id") == "groups"
        headings = shown.locator("#groups th").all_inner_texts()
        assert headings[:4] == ["language", "plain", "greek", "lower\nloses text"]
        row = shown.locator("#groups tr:has(b:text-is('el'))")
        assert row.locator("td + td b").all_inner_texts()[:3] == ["+6.1%", "best", "+6.1%"]
        assert row.locator(".best").count() == 1
        assert row.locator(".lost").count() == 1
        assert SCRIPT in shown.inner_text("#groups")
        assert shown.locator("#examples h3").all_inner_texts() == ["Code", "Numbers", "Latin", "Greek", "Han"]
        needs_scrolling = shown.locator("#groups .scroll").evaluate("box => box.scrollWidth > box.clientWidth")
        assert needs_scrolling == (width == 360)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen2", "cafe\u0301 \u0627\u0644\u0644\u0651\u064e\u0647"),  # NFC joins the accent, and swaps the two marks
        ("t5", "cafe\u0301"),
        ("bert", "한"),  # its normalizer writes the syllable as three letters
    ],
)
def test_another_canonical_form_is_no_loss(mill, name, text):
    mill.write("a.jsonl", [text])
    (output,) = mill.compare(compare__tokenizers=[str(needs.tokenizer(name))]).outputs
    assert output["groups"][0]["text_lost"] == 0
    assert output["documents_losing_text"] == 0
    assert output["documents_losing_whitespace"] == 0
