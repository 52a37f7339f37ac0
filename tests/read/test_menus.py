"""`corpus.drop_lines=menus` keeps a page's prose in any script, and counts what it drops."""

import gzip

import pytest

from pipeline.errors import ConfigError, RefusedError
from tests.support import formats, needs
from tests.support.takedowns import block, ids_of

pytestmark = pytest.mark.long

MENUS = {"corpus__drop_lines": "menus"}
PROSE = [
    "The river rose by a metre overnight.",
    'She said: "It will not rise again"',
    "  Was it the worst flood (of all?) \t",
    "It was the worst since 1950.[3][4]",
    "Er sagte: „Das Wasser steigt noch.“",
    "Река поднялась на метр за ночь.",
    "河水一夜之间上涨了一米。",
    "我用 Python 和 Rust 写代码。",
    "川の水位が一晩で一メートル上がった。",
    "강물이 밤새 일 미터나 불어났다고 합니다.",
    "नदी रात भर में एक मीटर बढ़ गई।",
    "هل ارتفع النهر مترا خلال الليل؟",
    "ወንዙ፡በአንድ፡ሌሊት፡አንድ፡ሜትር፡ጨመረ።",
    "ระดับน้ำในแม่น้ำสูงขึ้นหนึ่งเมตรในชั่วข้ามคืน",
    "ទឹកទន្លេបានឡើងមួយម៉ែត្រក្នុងមួយយប់។",
]
NOT_PROSE = [
    "Home",
    "",
    "Home | News | Sport | Weather | Contact us",
    "All rights are reserved.",
    "See www.a.b.c.d.e.org.",
    "首页 新闻 体育 娱乐 财经 联系我们",
    "版权所有。",
    "หน้าแรก ข่าว กีฬา บันเทิง นโยบายความเป็นส่วนตัว",
]


def test_prose_stays_and_the_rest_is_dropped_and_counted(mill):
    menu = "\n".join(NOT_PROSE)
    pages = [f"{menu}\n{line}\n{menu}" for line in PROSE] + ["\n".join(PROSE), menu, "", f"Home\r\n{PROSE[0]}\r\n"]
    mill.write("a.jsonl", pages)
    done = mill.cli(**MENUS)
    expected = [*PROSE, "\n".join(PROSE), PROSE[0]]
    assert mill.texts() == expected, done.stderr

    stats = mill.json("stats")
    lines = (2 * len(PROSE) + 1) * len(NOT_PROSE) + 1
    dropped_bytes = len("".join(pages).encode()) - len("".join(expected).encode())
    assert stats["dropped_lines"] == {"bytes": dropped_bytes, "emptied": 1, "lines": lines}
    assert stats["records"] == {"read": len(pages), "empty": 2, "rejected": 0}
    assert f"{lines} lines" in done.stdout
    assert f"{lines} lines" in (mill.out / "report.html").read_text()
    with pytest.raises(RefusedError, match="corpus.drop_lines"):
        mill.run()


def test_a_file_of_nothing_but_menus_or_of_nothing(mill):
    mill.write("a.jsonl", ["Home", "About"])
    mill.write("b.jsonl", [""])
    mill.write("c.jsonl", PROSE[:1])
    assert mill.run(**MENUS).stats["dropped_lines"]["emptied"] == 2
    assert mill.texts() == PROSE[:1]


def test_a_real_crawled_page_keeps_its_sentences_and_then_passes_a_quality_rule(mill):
    mill.write("a.wet", gzip.decompress(needs.shared("faults/whirlwind.warc.wet.gz").read_bytes()))
    mill.run()
    with pytest.raises(RefusedError, match="leave nothing"):
        mill.select(select__quality=["fineweb"])
    mill.run(output__rebuild=True, **MENUS)
    assert mill.texts()[0].startswith("Iste articlo ye en proceso")
    assert mill.select(select__quality=["fineweb"]).removed.quality == 0


def test_a_purged_page_stays_out_when_lines_are_dropped_later(mill):
    page = f"Home\n{PROSE[0]}"
    mill.write("a.jsonl", formats.lines([{"id": "gone", "text": page}, {"id": "stays", "text": PROSE[1]}]))
    mill.run()
    block(mill, "gone")
    mill.purge()
    mill.write("b.jsonl", formats.lines([{"id": "copy", "text": page}]))
    mill.run(output__rebuild=True, **MENUS)
    assert ids_of(mill) == ["stays"]


def test_a_vocabulary_is_not_trained_on_the_dropped_lines(mill):
    mill.write("a.jsonl", ["zzqq zzqq\n" * 99 + "\n".join(PROSE[:4])])
    mill.run(tokenizer__path=None, tokenizer__preset="byte-bpe", train__vocab_size=270, **MENUS)
    assert not [token for token in mill.json("tokenizer/tokenizer")["model"]["vocab"] if "zz" in token]


def test_candidate_tokenizers_are_compared_on_the_text_that_a_run_would_keep(mill):
    mill.write("a.jsonl", [f"Home\nAbout us\n{line}" for line in PROSE])
    tokens = mill.run(**MENUS).stats["tokens"]
    (candidate,) = mill.compare(compare__tokenizers=[str(mill.keys["tokenizer__path"])], **MENUS).outputs
    assert candidate["tokens"] == tokens


def test_a_selection_refuses_an_output_that_still_has_its_menus(mill):
    mill.write("a.jsonl", PROSE)
    mill.run()
    with pytest.raises(ConfigError, match="was made without corpus.drop_lines=menus"):
        mill.select(**MENUS)


@pytest.mark.parametrize("key", ["corpus__messages_field", "corpus__pair_field"])
def test_it_is_refused_for_conversations_and_pairs(mill, key):
    with pytest.raises(ConfigError, match="corpus.drop_lines"):
        mill.run(**MENUS, **{key: "other"})
