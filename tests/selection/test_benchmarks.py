"""A document goes if it shares a run of words with evaluation data, however either was written."""

import json
import random
import re
import zipfile

import pyarrow as pa
import pytest

from pipeline.errors import ConfigError, CorpusError
from pipeline.read import items
from tests.support import formats, needs, texts
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

QUESTION = "A farmer has seventeen sheep, and all but nine of them run away; how many does she still have"
OTHER = 'Which planet of our system, "by mass", is second only to the one that Galileo watched at night'


def leaks(mill, files, **keys):
    """The match of each row that is left out."""
    for name, content in files.items():
        path = mill.folder / "evals" / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return {row["row"]: row["match"] for row in mill.removed(select__benchmarks=[mill.folder / "evals"], **keys)}


@pytest.fixture(scope="module")
def tokenized(new_mill):
    mill = new_mill()
    mill.write("a.jsonl", ["nothing here", f"so: {QUESTION}?", f"{OTHER}."])
    mill.run()
    return mill


@pytest.fixture
def leaky(mill, tokenized):
    mill.keys["output__dir"] = tokenized.out
    return mill


@pytest.mark.parametrize("name", sweep(["gpt2", "tinyllama-v1.1", "bert", "bert-ner", "t5"], quick=["gpt2", "bert"]))
def test_every_planted_run_is_found_and_no_shorter_one(new_mill, name):
    mill, rng = new_mill(needs.tokenizer(name)), random.Random(0)
    stock = sorted({word.lower() for word in texts.prose() if re.fullmatch("[A-Za-z0-9]+", word)})
    stock += ["café", "naïve", "жизнь", "señor"] * 10
    strings, corpus = [rng.choices(stock, k=30) for _ in range(300)], []
    for number, words in enumerate(strings):
        start, case = rng.randrange(17), rng.choice([str, str.upper, str.title])
        gaps = rng.choice([[" "], [" ", "\n", "\r\n", "  ", "\t", "\xa0"], [", ", " - ", "... ", " "]])
        run = "".join(case(word) + rng.choice(gaps) for word in words[start : start + 13 - number % 2]).strip()
        before, after = rng.choice([("", ""), ("zzq ", " qzz"), ('zzq:"', '"qzz'), ("zzq\n\n(", ")."), ("日", "本")])
        corpus.append(before + run + after)
    mill.write("a.jsonl", corpus)
    mill.run()
    found = leaks(mill, {"e.jsonl": formats.lines({"question": " ".join(words)} for words in strings)})
    assert not [corpus[row] for row in range(0, 300, 2) if found.get(row) != f"e.jsonl:{row}"]
    # Where a tokenizer has no token for a letter, it sees other words.
    assert not [row for row in found if row % 2 and (name not in ("t5", "bert-ner") or "".join(strings[row]).isascii())]


def test_a_short_string_matches_whole_and_a_shorter_one_is_counted(mill, caplog):
    nine, seven = "one two three four five six seven eight nine", "red green blue cyan pink grey teal"
    chinese = "有一个农夫养了十七只羊除了九只以外都跑掉了"
    mill.write(
        "a.jsonl", [f"x {nine} y", nine[:-5], "one two three four", "five six seven eight nine", seven, chinese[2:]]
    )
    mill.run()
    records = [{"id": 7, "q": nine, "a": seven}, {"q": chinese}]
    files = {"e.jsonl": formats.lines(records), "short.txt": "yes\n"}
    assert leaks(mill, files) == {0: "e.jsonl:0 (7)", 5: "e.jsonl:1"}
    assert "no item is long enough to be looked for in short.txt" in caplog.text
    first, _ = mill.select(select__benchmarks=[mill.folder / "evals"]).benchmarks
    assert (first.name, first.items, first.strings, first.unchecked, first.removed) == ("e.jsonl", 2, 3, 0, 2)
    assert leaks(mill, files, select__overlap_words=5).keys() == {0, 1, 3, 4, 5}


SOURCE = "https://en.wikipedia.org/wiki/List_of_common_errors_in_the_kitchen#Bread_and_other_baked_goods"
SHORT_ITEMS = [
    ("Where did pretzels first appear?", "Nobody knows for sure", "In a monastery; Somewhere in Europe"),
    ("Name the capital of modern landlocked Austria", "Vienna", "Wien"),
    ("What is your job?", "I have no comment", "I have no comment"),
    ("Why?", "Because yeast makes the dough rise up", "Yeast"),
    ("法国的首都是哪里？", "巴黎是法国首都", "巴黎"),
    ("Which of these ancient rivers flows north through the desert?", "all of the above", "none of the above"),
    ("Who are you?", "Nobody", "A; B; C; D; E"),
]
QUOTING = [
    ("Q: Where did pretzels first appear?\nA: Nobody knows for sure.", 0),
    ("Somewhere in Europe. " + "Other words go here. " * 99 + "WHERE did pretzels first appear", 0),
    ("Name the capital of modern landlocked Austria: Vienna", 1),
    ("What is your job? I have no comment.", 2),
    ("Why? Because yeast makes the dough rise up.", 3),
    ("问：法国的首都是哪里？答：巴黎是法国首都。", 4),
]
INNOCENT = [
    "Where did pretzels first appear?",
    "Nobody knows for sure. In a monastery, somewhere in Europe.",
    "Where did pretzels first appear? I have no comment.",
    "Where did pretzels first appear? Where did pretzels first appear? Common Kitchen Errors",
    "Pick one: all of the above, or none of the above.",
    "Who are you? Nobody. A B C D E",
    f"See {SOURCE} for more.",
]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_short_question_counts_together_with_its_answers_and_a_link_to_its_source_does_not(mill, name):
    mill.write("a.jsonl", [text for text, _ in QUOTING] + INNOCENT)
    mill.run()
    records = [
        {"Category": "Common Kitchen Errors", "Question": question, "Best": best, "Others": others, "Source": SOURCE}
        for question, best, others in SHORT_ITEMS
    ]
    found = leaks(mill, {name: formats.WRITERS[name](records)})
    assert found == {row: f"{name}:{item}" for row, (_, item) in enumerate(QUOTING)}
    (figures,) = mill.select(select__benchmarks=[mill.folder / "evals"]).benchmarks
    assert (figures.items, figures.unchecked) == (7, 1)


@pytest.mark.parametrize(
    "no_quotation",
    [
        "0 " * 30,
        "[" + "0.5, " * 20 + "]",
        "哈" * 40,
        SOURCE,
        SOURCE.removeprefix("https://"),
        "first.middle.last.name@some.long.host.name.example.org",
    ],
    ids=["zeros", "halves", "laughter", "URL", "URL without a scheme", "e-mail"],
)
def test_an_address_or_a_repeated_word_is_no_quotation_alone_or_within_a_string(mill, no_quotation):
    within = f"Take the data from {no_quotation} and say which of the rows is longest, and then why"
    mill.write("a.jsonl", [f"We saw {no_quotation} there.", within, f"data from {no_quotation} and say"])
    mill.run()
    assert leaks(mill, {"e.jsonl": formats.lines([{"q": no_quotation}, {"q": within}])}) == {1: "e.jsonl:1"}
    assert mill.select(select__benchmarks=[mill.folder / "evals"]).benchmarks[0].unchecked == 1


@pytest.mark.parametrize("name", sweep(formats.WRITERS, quick=["a.jsonl", "a.csv", "a.parquet"]))
def test_every_format_gives_every_field_or_those_named(leaky, name):
    files = {name: formats.WRITERS[name]([{"question": "Why?", "hint": OTHER}, {"question": QUESTION, "hint": "no"}])}
    assert leaks(leaky, files) == {1: f"{name}:1", 2: f"{name}:0"}
    assert leaks(leaky, files, select__benchmark_fields=["Question"]) == {1: f"{name}:1"}


NESTED = [{"turns": [{"parts": [QUESTION]}], "image": {"bytes": b"\xff\xd8"}}]
SHAPES = {
    "headerless.csv": f'"{QUESTION}",1,2,B\n"{QUESTION[:30]}",3,4,A\n',
    "titled.csv": f'\ufeffSheep quiz;\r\n\r\nq;q\r\n"{QUESTION}";9\r\n;\r\n',
    "one-column.csv": f'question\n"{QUESTION}"\n',
    "lines.txt": f"{QUESTION}\nWhy?\n",
    "strings.json": json.dumps([QUESTION]),
    "one-object.json": json.dumps({"examples": [{"input": QUESTION}], "padding": "x " * 600_000}),
    "nested.parquet": formats.parquet(pa.Table.from_pylist(NESTED)),
    "packed.jsonl.zst": formats.COMPRESSORS[".zst"](formats.lines([{"text": QUESTION}])),
}


@pytest.mark.parametrize("name", SHAPES)
def test_benchmarks_as_they_are_published(leaky, name):
    assert leaks(leaky, {name: SHAPES[name]}) == {1: f"{name}:0"}


def test_a_wrapped_text_file_is_one_passage_and_a_changed_file_is_noticed(leaky):
    assert leaks(leaky, {"e.txt": QUESTION.replace(" a", "\na").replace(" h", "\nh")}) == {1: "e.txt"}
    assert leaks(leaky, {"e.txt": OTHER}) == {2: "e.txt:0"}


@pytest.mark.parametrize(
    ("files", "keys", "error", "message"),
    [
        ({}, {}, CorpusError, "select.benchmarks: .*evals"),
        ({"e.jsonl": '{"q": "a"}\n{"q": \n'}, {}, CorpusError, "select.benchmarks: e.jsonl:2: malformed JSON"),
        ({"e.jsonl": '{"q": 1}'}, {}, CorpusError, "e.jsonl has no text"),
        ({"e.jsonl": '{"q": "a"}'}, {"select__benchmark_fields": ["x"]}, CorpusError, r"fields x \(it has q\)"),
        ({"e.jsonl": '{"q": "a"}'}, {"select__benchmark_fields": ["q", "x"]}, ConfigError, "has the field x"),
        ({"e.jsonl.gz": formats.COMPRESSORS[".gz"](b'"some words"\n' * 2000)}, {}, ConfigError, "more than"),
    ],
)
def test_a_benchmark_that_cannot_be_checked_is_an_error(leaky, monkeypatch, files, keys, error, message):
    monkeypatch.setattr(items, "MOST_BYTES", 10_000)
    with pytest.raises(error, match=message):
        leaks(leaky, files, **keys)


THAI = "เมืองหลวงของประเทศไทยคือเมืองอะไร และมีประชากรประมาณกี่คน"
CHINESE = "下列关于我国现行宪法修改程序的说法中哪一项是正确的"
MEDIAN = f"What is the median of {', '.join(map(str, range(1, 16)))}?"


@pytest.mark.parametrize(
    ("name", "content", "leak", "innocent"),
    [
        ("e.jsonl", formats.lines([{"q": THAI}]), f"คำถามคือ{THAI}ครับ", THAI[:20]),
        (
            "e.jsonl",
            formats.lines([{"q": CHINESE, "a": "中华人民共和国宪法"}]),
            f"问{CHINESE}呢",
            "根据中华人民共和国宪法规定",
        ),
        ("e.jsonl", formats.lines([{"q": MEDIAN}]), f"Quiz: {MEDIAN}", f"May: {' '.join(map(str, range(1, 32)))}"),
        ("e.jsonl", formats.lines([{"payload": json.dumps({"question": CHINESE})}]), CHINESE, "text"),
        (
            "e.tsv",
            b'q\ta\n"Rye" is a grain that grows well in cold places?\tyes\n',
            "Rye is a grain that grows well in cold places",
            "text",
        ),
    ],
    ids=["Thai", "Chinese", "counting", "JSON in a string", "unquoted TSV"],
)
def test_a_leak_is_found_and_a_match_by_chance_is_not(mill, name, content, leak, innocent):
    mill.write("a.jsonl", [leak, innocent])
    mill.run()
    (mill.folder / name).write_bytes(content)
    assert [row["row"] for row in mill.removed(select__benchmarks=[mill.folder / name])] == [0]


@pytest.mark.parametrize("name", ["more.yaml", "more.md"])
def test_a_test_set_of_no_known_format_is_refused(mill, name):
    mill.write("a.jsonl", ["text"])
    mill.run()
    (evals := mill.folder / "evals").mkdir()
    for file in ("e.txt", name):
        (evals / file).write_text(MEDIAN)
    with pytest.raises(CorpusError, match=name):
        mill.select(select__benchmarks=[evals])


def test_so_is_one_in_an_archive(mill):
    mill.write("a.jsonl", ["text"])
    mill.run()
    with zipfile.ZipFile(mill.folder / "e.zip", "w") as archive:
        for name in ("e.txt", "q.yaml"):
            archive.writestr(name, MEDIAN)
    with pytest.raises(CorpusError, match="q.yaml"):
        mill.select(select__benchmarks=[mill.folder / "e.zip"])
