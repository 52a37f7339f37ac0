"""The output never depends on the engine."""

import json
import random
import subprocess
import sys

import pytest

from pipeline import EncodeConfig
from pipeline.arrays import Ragged, strings
from pipeline.build.tokenizer import load_tokenizer
from pipeline.errors import ConfigError
from pipeline.tokenizer.engines import routing
from pipeline.tokenizer.engines.choice import choose_engines, counter_without_whitespace
from pipeline.tokenizer.engines.families import SPLITS, gigatoken_obstacle, split_of
from pipeline.tokenizer.engines.giga import GigatokenEngine
from pipeline.tokenizer.engines.reference import TokenizersEngine
from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from tests.support import needs, texts, tiny
from tests.support.mill import configure
from tests.support.parity import assert_engines_agree, assert_same
from tests.support.sweeps import sweep

pytestmark = pytest.mark.long

FAST = [
    "gpt2",
    "roberta",
    "pythia",
    "pythia-410m",
    "minimind",
    "olmo2-dolma2",
    "smollm2",
    "swe-gpt",
    "wizardcoder",
    "tinyllama-v1.1",
    "mistral-7b",
]
RECENT = ["deepseek", "gemma", "llama3", "nemo", "o200k-harmony", "qwen2"]


def engines_of(folder, mode="text"):
    config = configure(tokenizer__path=folder, encode__special_tokens=mode)
    return choose_engines(load_tokenizer(config, for_run=True).spec, config.encode)


@pytest.mark.parametrize("name", sweep(FAST + RECENT, quick=["gpt2", "pythia", "tinyllama-v1.1", "llama3"]))
def test_both_engines_agree(name):
    assert_engines_agree(needs.tokenizer(name))


def changed(name, folder, **steps):
    tokenizer = json.loads((needs.tokenizer(name) / "tokenizer.json").read_bytes())
    return tiny.save(folder, {"tokenizer.json": tokenizer | steps})


@pytest.mark.parametrize("split", ["Qwen 3.5"])
def test_both_engines_agree_on_splits_of_which_we_have_no_tokenizer(tmp_path, split):
    first = {"type": "Split", "pattern": {"Regex": SPLITS[split][0]}, "behavior": "Isolated", "invert": False}
    steps = {"type": "Sequence", "pretokenizers": [first, tiny.BYTE_LEVEL | {"use_regex": False}]}
    assert_engines_agree(changed("pythia", tmp_path, pre_tokenizer=steps))


def test_every_split_is_tested():
    names = {
        "cl100k": "olmo2-dolma2",
        "Qwen 2": "qwen2",
        "o200k": "o200k-harmony",
        "Tekken": "nemo",
        "DeepSeek V3": "deepseek",
    }
    assert {*names, "Qwen 3.5"} == set(SPLITS)
    assert set(names.values()) < {*FAST, *RECENT}
    for split, name in names.items():
        assert split_of(Spec.merge(read_files(str(needs.tokenizer(name))))) == split


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_both_engines_agree_on_sentencepiece_as_it_is_converted_today(tmp_path, scheme):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    assert_engines_agree(changed("tinyllama-v1.1", tmp_path, normalizer=None, pre_tokenizer=metaspace))


@pytest.mark.parametrize("name", sweep(["bert", "bert-ner"], quick=["bert"]))
def test_the_table_gives_the_ids_of_berts_normalizer(name):
    assert_engines_agree(needs.tokenizer(name), "tokenizers+table")


@pytest.mark.parametrize("name", ["t5", "smollm2"])
def test_pieces_give_the_ids_of_the_whole_without_a_fast_engine(name, monkeypatch):
    engines = choose_engines(Spec.merge(read_files(str(needs.tokenizer(name)))), EncodeConfig(engine="tokenizers"))
    monkeypatch.setattr(routing, "PIECE_BYTES", 3)
    assert engines.cuts
    assert not engines.is_fast
    assert_same(engines, [*texts.real(2, 1500), *texts.awkward(500, 3, [*"ab日é \n" * 9, *texts.AWKWARD])])


def test_only_the_piece_around_an_odd_character_takes_the_slow_way(monkeypatch):
    engines, seen, encode = engines_of(needs.tokenizer("pythia")), [], TokenizersEngine.encode
    long = "".join(texts.real(10))
    given = [long + "\U0010fffe" + long, "नमस्ते दुनिया e\u0301 " * 50]
    assert engines.agree(given)
    monkeypatch.setattr(
        TokenizersEngine, "encode", lambda self, column: seen.extend(column.to_pylist()) or encode(self, column)
    )
    engines.active.encode(strings(given))
    assert len(seen) == 1
    assert len(seen[0]) < 2000


@pytest.mark.slow
def test_gemmas_whitespace_tokens_are_weighed_alike_by_both_engines():
    spec = Spec.merge(read_files(str(needs.tokenizer("gemma"))))
    fast, exact = (counter_without_whitespace(spec, EncodeConfig(engine=engine)) for engine in ("auto", "tokenizers"))
    given = [*texts.real(3), *texts.awkward(200, 1, [*texts.AWKWARD, "<table>", "</td>", "▁▁"])]
    assert isinstance(fast.__self__, GigatokenEngine)
    assert list(map(fast, given)) == list(map(exact, given))


def test_no_real_tokenizer_reaches_gigatoken_untested():
    specs = {
        folder.name: load_tokenizer(configure(tokenizer__path=folder), for_run=True).spec
        for folder in needs.shared("real-tokenizers").glob("*/")
    }
    fast = {name for name, spec in specs.items() if spec.has_vocabulary and not gigatoken_obstacle(spec)}
    assert fast == set(FAST) - set(needs.HUB)


@pytest.mark.parametrize("mode", ["text", "match"])
@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
def test_both_engines_agree_on_added_tokens_that_overlap_or_have_flags(tmp_path, mode, normalizer):
    rng = random.Random(1)
    contents = ["ab", "abc", "bcd", "<s>a", "s>", "\n ", "é", "e\u0301x", "  b", "<x>"]
    for round in range(25):
        files = tiny.files()
        tokenizer = files["tokenizer.json"]
        tokenizer["normalizer"], first = normalizer, tokenizer["added_tokens"][-1]["id"] + 1
        for id, content in enumerate(rng.sample([c for c in contents if c != "é"], 4), first):
            flags = {flag: rng.random() < 0.2 for flag in ("lstrip", "rstrip", "single_word", "normalized", "special")}
            tokenizer["added_tokens"].append(tiny.added(id, content, **flags))
        engines = engines_of(tiny.save(tmp_path / str(round), files), mode)
        assert engines.active.name == "gigatoken"
        assert engines.agree(texts.awkward(200, round, [*contents, *"abcdx \n", "    ", "<s>", "</s>"]))


@pytest.mark.parametrize("mode", ["text", "match"])
def test_both_engines_agree_where_digits_are_set_apart_and_added_tokens_hold_digits(tmp_path, mode):
    rng = random.Random(2)
    contents = ["12", "1a", "a1", "<x_1>", "2 ", " 2", "121"]
    digits = {"type": "Digits", "individual_digits": True}
    for round in range(15):
        files = tiny.files()
        tokenizer = files["tokenizer.json"]
        tokenizer["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, tokenizer["pre_tokenizer"]]}
        for id, content in enumerate(rng.sample(contents, 4), tokenizer["added_tokens"][-1]["id"] + 1):
            flags = {flag: rng.random() < 0.2 for flag in ("lstrip", "single_word", "normalized", "special")}
            tokenizer["added_tokens"].append(tiny.added(id, content, **flags))
        engines = engines_of(tiny.save(tmp_path / str(round), files), mode)
        assert engines.active.name == "gigatoken"
        assert engines.agree(texts.awkward(200, round, [*contents, *"12ax \n²٣Ⅷ", "    ", "'s"]))


@pytest.mark.parametrize("name", ["bert", "t5", "falcon-40b"])
def test_auto_says_why_it_takes_tokenizers_and_forcing_is_refused(mill, name):
    mill.write("a.jsonl", ["some text"])
    with pytest.raises(ConfigError, match=r"encode.engine=gigatoken cannot encode .* exactly: it"):
        mill.run(tokenizer__path=needs.tokenizer(name), encode__engine="gigatoken")
    assert not mill.out.exists()
    mill.run(tokenizer__path=needs.tokenizer(name))
    engine = mill.json("manifest")["engine"]
    assert engine["name"] == "tokenizers"
    assert engine["reason"].startswith("not gigatoken, because it")


def test_the_engine_is_not_in_the_recipe(mill):
    mill.write("a.jsonl", texts.awkward(50))
    mill.run(encode__engine="gigatoken")
    assert mill.json("manifest")["engine"]["name"] == "gigatoken"
    assert mill.result() == mill.from_scratch(encode__engine="tokenizers")
    assert mill.run(encode__engine="tokenizers").status == "unchanged"


def faulty(monkeypatch, trigger):
    encode = GigatokenEngine.encode_ended

    def wrong(self, given, end):
        ids = encode(self, given, end)
        rows = [ids[n][1:] if trigger in text else ids[n] for n, text in enumerate(given.as_strings().to_pylist())]
        return Ragged.from_rows(rows, "uint32")

    monkeypatch.setattr(GigatokenEngine, "encode_ended", wrong)


def test_a_failed_parity_probe_leaves_gigatoken_out(monkeypatch, tiny_tokenizer):
    faulty(monkeypatch, "\t")
    engines = engines_of(tiny_tokenizer)
    assert (engines.active.name, "parity probe" in engines.reason) == ("tokenizers", True)


def test_a_difference_in_mid_run_redoes_the_part_and_the_run_stays_with_tokenizers(mill, monkeypatch, caplog):
    mill.write("a.jsonl", [f"poison {n}" * 20 for n in range(100)])
    mill.write("b.jsonl", ["harmless"])
    expected = mill.from_scratch()
    faulty(monkeypatch, "poison")
    mill.run(workers=1)
    assert mill.result() == expected
    assert mill.json("manifest")["engine"]["units"] == {"tokenizers": 2}
    assert "disagreed on a sampled document" in caplog.text


NEVER_REPEATING = """
import sys
import numpy as np, psutil
from pipeline import Config, TokenizerConfig
from pipeline.build.tokenizer import load_tokenizer
from pipeline.arrays import strings
from pipeline.tokenizer.engines import giga
from pipeline.tokenizer.engines.choice import choose_engines

giga._MAX_GROWTH_BYTES, giga._CHECK_EVERY_BYTES = int(sys.argv[2]), 1
config = Config(tokenizer=TokenizerConfig(path=sys.argv[1]))
engine, rng = choose_engines(load_tokenizer(config, for_run=True).spec, config.encode).active, np.random.default_rng(0)
sizes = []
for _ in range(20):
    sizes.append(psutil.Process().memory_info().rss)
    letters = rng.integers(97, 123, 1 << 20, np.uint8)
    letters[::9] = 32
    engine.encode(strings([letters.tobytes().decode()]))
print(max(sizes) - sizes[0] >> 20)
"""


@pytest.mark.slow
def test_the_cache_is_bounded_on_text_that_never_repeats(tiny_tokenizer):
    def growth(limit):
        return int(subprocess.check_output([sys.executable, "-c", NEVER_REPEATING, tiny_tokenizer, str(limit)]))

    assert growth(16 << 20) < growth(1 << 40) / 2


def test_a_merge_that_is_listed_twice_keeps_a_tokenizer_from_gigatoken(tmp_path):
    files = tiny.files()
    files["tokenizer.json"]["model"]["merges"].append(tiny.MERGES[3])
    engines = engines_of(tiny.save(tmp_path, files))
    assert (engines.active.name, engines.reason) == ("tokenizers", "not gigatoken, because it lists a merge twice")


@pytest.mark.parametrize("found_by", ["the sample", "the user"])
def test_what_an_engine_made_is_made_again_once_it_is_caught(mill, monkeypatch, found_by):
    mill.write("a.jsonl", [*(f"plain {n}" for n in range(2000)), "one zebra"])
    expected = mill.from_scratch()
    faulty(monkeypatch, "zebra")
    mill.run()
    assert mill.result() != expected
    if found_by == "the sample":
        mill.write("b.jsonl", ["zebra, sampled"])
        mill.run()
    else:
        mill.run(encode__engine="tokenizers", output__rebuild=True)
    assert mill.rows()[:2001] == expected[0]
    assert "gigatoken" not in mill.json("manifest")["engine"]["units"]
    assert mill.run().status == "unchanged"
