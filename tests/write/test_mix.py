"""A mix takes each source's share, repeats evenly, and never trains on what it holds out."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import MixSource
from pipeline.errors import ConfigError, RefusedError
from tests.support import formats, tiny
from tests.support.manual import TEMPLATE
from tests.support.mill import cli, read_table

pytestmark = pytest.mark.long

SIZES = {"a": 120, "b": 40, "c": 15}


@pytest.fixture(scope="module")
def outputs(new_mill):
    mills = {name: new_mill() for name in SIZES}
    for name, mill in mills.items():
        mill.write("a.jsonl", [f"{name}{number} " * (1 + number % 7) for number in range(SIZES[name])])
        mill.run()
    return mills


def mixed(outputs, folder, shares, **keys):
    """How often each document is in each split."""
    sources = {name: MixSource(dir=outputs[name].out, **share) for name, share in shares.items()}
    result = outputs["a"].pack(pack__dir=folder, pack__strategy="none", mix__sources=sources, **keys)
    return {
        split: list(map(tuple, read_table(folder / split)["input_ids"].to_pylist()))
        for split in result.figures["splits"]
    }


def documents(mill):
    return {tuple(row["input_ids"]) for row in mill.rows()}


@pytest.mark.slow
@settings(max_examples=8)
@given(
    weights=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    budget=st.integers(1000, 9000),
    seed=st.integers(0, 9),
    fraction=st.sampled_from([0, 0.2]),
)
def test_shares_hold_repeats_are_even_and_splits_are_apart(outputs, tmp_path_factory, weights, budget, seed, fraction):
    shares = {"a": {"weight": weights[0]}, "b": {"weight": weights[1]}, "c": {"epochs": 3}}
    keys = {"mix__tokens": budget, "mix__seed": seed, "mix__max_epochs": 99, "select__validation_fraction": fraction}
    splits = mixed(outputs, tmp_path_factory.mktemp("mix"), shares, workers=1, **keys)
    assert splits == mixed(outputs, tmp_path_factory.mktemp("mix"), shares, workers=2, **keys)
    uses, tokens = Counter(splits["train"]), {}
    for name, mill in outputs.items():
        held_out = set(splits.get(f"validation_{name}", ()))
        assert held_out <= documents(mill)
        assert not held_out & set(uses)
        counts = [uses[document] for document in documents(mill) - held_out]
        assert max(counts) - min(counts) <= 1
        assert name != "c" or set(counts) == {3}
        tokens[name] = sum(uses[document] * len(document) for document in documents(mill))
    for name, weight in zip("ab", weights, strict=True):
        share = (budget - tokens["c"]) * weight / sum(weights)
        assert 0 <= share - tokens[name] <= max(map(len, documents(outputs[name])))


def test_too_large_a_budget_is_refused_with_the_largest_that_fits(outputs, tmp_path):
    shares = {"a": {"weight": 1}, "b": {"weight": 1}}
    with pytest.raises(RefusedError, match="passes over b") as refusal:
        mixed(outputs, tmp_path, shares, mix__tokens="1M")
    largest = int(re.search(r"mix.tokens=(\d+)", refusal.value.remedy)[1])
    assert largest == 2 * 4 * sum(map(len, documents(outputs["b"])))
    assert mixed(outputs, tmp_path, shares, mix__tokens=largest)["train"]


def test_select_says_what_a_pack_takes_and_any_stretch_has_the_mix(outputs, tmp_path):
    shares = {"a": {"epochs": 2}, "b": {"epochs": 4}}
    train = mixed(outputs, tmp_path, shares)["train"]
    chosen = outputs["a"].select(mix__sources={n: MixSource(dir=outputs[n].out, **s) for n, s in shares.items()})
    for source in chosen.sources:
        own = [document for document in train if document in documents(outputs[source.name])]
        assert (source.documents, source.tokens) == (len(own), sum(map(len, own)))
        assert source.epochs == shares[source.name]["epochs"]
    of_b = documents(outputs["b"])
    assert sum(document in of_b for document in train[: len(train) // 2]) == 2 * len(of_b)


@pytest.mark.parametrize("with_file", [False, True])
def test_a_mix_on_the_command_line(outputs, tmp_path, with_file):
    (tmp_path / "mix.yaml").write_text(f"mix: {{sources: {{b: {{dir: {outputs['b'].out}, epochs: 4}}}}}}")
    first = (
        ["--config-dir", tmp_path, "--config-name", "mix"] if with_file else [f"mix.sources.b.dir={outputs['b'].out}"]
    )
    keys = ["b.epochs=2", f"a.dir={outputs['a'].out}", "a.include=[*.jsonl,x]", "a.weight=1"]
    done = cli("select", *first, *(f"mix.sources.{key}" for key in keys), "format=json")
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr, done.stderr
    assert [(s["name"], s["documents"]) for s in json.loads(done.stdout)["sources"]] == [("b", 80), ("a", 120)]


def test_shares_of_a_mix_give_the_rows_of_one_run(outputs, tmp_path):
    shares, keys = {"a": {"weight": 1}, "b": {"weight": 1}}, {"mix__tokens": 2000}
    sources = {name: MixSource(dir=outputs[name].out, **share) for name, share in shares.items()}
    for index in (0, 1, 0, 1):
        share = {"task__index": index, "task__count": 2, "pack__strategy": "none"}
        outputs["a"].pack(pack__dir=tmp_path / "shared", mix__sources=sources, **share, **keys)
    assert mixed(outputs, tmp_path / "shared", shares, **keys) == mixed(outputs, tmp_path / "alone", shares, **keys)


def test_sources_with_different_tokenizers_are_refused(outputs, mill):
    mill.write("a.jsonl", ["text"])
    mill.run(tokenizer__path=tiny.save(mill.folder / "other", tiny.files(5)))
    with pytest.raises(RefusedError, match="different tokenizers"):
        mixed(outputs | {"d": mill}, mill.folder / "mix", {"a": {}, "d": {}})


def test_the_length_limits_leave_out_shorter_and_longer_documents(outputs, tmp_path):
    kept = mixed(outputs, tmp_path, {"a": {}}, select__min_tokens=9, select__max_tokens=17)["train"]
    assert sorted(kept) == sorted(document for document in documents(outputs["a"]) if 9 <= len(document) <= 17)


def test_a_kept_field_is_never_taken_for_a_loss_mask(mill):
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    mill.write("a.jsonl", formats.lines([{"text": "some text", "assistant_masks": "a string", "messages": talk}]))
    (mill.folder / "chat.jinja").write_text(TEMPLATE)
    mill.run(corpus__keep_fields=["assistant_masks"])
    mill.run(
        output__dir=mill.folder / "chat", corpus__messages_field="messages", chat__template=mill.folder / "chat.jinja"
    )
    sources = {"text": MixSource(dir=mill.out), "chat": MixSource(dir=mill.folder / "chat")}
    mill.pack(pack__dir=mill.folder / "p", mix__sources=sources, pack__strategy="none")
    masks = {tuple(row["input_ids"]): row["assistant_masks"] for row in read_table(mill.folder / "p/train").to_pylist()}
    ids = mill.rows()[0]["input_ids"]
    assert masks[tuple(ids)] == [1] * len(ids)


def test_sources_may_overlap_but_not_be_framed_otherwise(mill):
    mill.write("a.jsonl", ["one", "two"])
    mill.write("b.jsonl", ["three"])
    mill.run()
    mill.run(output__dir=mill.folder / "bos", encode__bos=True)
    mill.keys["export__dir"] = mill.folder / "e"
    whole = {"whole": MixSource(dir=mill.out, weight=70)}
    part = {"part": MixSource(dir=mill.out, where=["source==b.jsonl"])}
    overlapping = part | {"rest": MixSource(dir=mill.out, where=["length>0"])}
    sources = mill.export(mix__sources=overlapping).figures["sources"]
    assert [source["documents"] for source in sources] == [1, 3]
    assert sources[0]["epochs"] == 2
    apart = part | {"rest": MixSource(dir=mill.out, where=["source!=b.jsonl"])}
    assert [source["documents"] for source in mill.export(mix__sources=apart).figures["sources"]] == [1, 2]
    framed = whole | {"bos": MixSource(dir=mill.folder / "bos", weight=70)}
    with pytest.raises(RefusedError, match="different BOS or EOS"):
        mill.export(mix__sources=framed)
    with pytest.raises(ConfigError, match="bos has 3 documents, 3 exact copies"):
        mill.export(mix__sources=framed, mix__same_framing=False, select__dedup="exact")
    with pytest.raises(ConfigError, match="mix.sources.code has no weight"):
        mill.export(mix__sources=whole | {"code": MixSource(dir=mill.out)})


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (b"mix:\n  sources:\n    - dir: web\n", "mix.sources is a list"),
        (b"mix: {stages: {a: {weights: [1]}}}", "mix.stages.a.weights is a list"),
        (b"mix: {sources: {a: {where: score>=3}}}", "mix.sources.a.where is not a list"),
        (b"# caf\xe9\n", "m.yaml"),
    ],
)
def test_a_faulty_mix_file_is_named(tmp_path, content, shown):
    (tmp_path / "m.yaml").write_bytes(content)
    done = cli("select", "--config-dir", tmp_path, "--config-name", "m")
    assert done.returncode == 2
    assert shown in done.stderr
