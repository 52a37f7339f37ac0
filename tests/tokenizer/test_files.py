"""Tokenizer files as people save them, and as they get damaged."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.tokenizer.library import compile_tokenizer
from tests.support import tiny
from tests.support.mill import configure


def validate(path):
    return pipeline.validate(configure(tokenizer__path=path))


@pytest.mark.parametrize("head", ["", "\ufeff", "tokenizer.json\r\n\r\n"])
def test_one_file_is_known_by_its_content(tmp_path, head):
    path = tmp_path / "Download (2).TXT"
    path.write_text(head + json.dumps(tiny.files()["tokenizer.json"], indent=1), newline="\r\n")
    result = validate(path)
    assert (result.ok, result.roles) == (True, {"bos": "<s>", "eos": "</s>", "pad": "<pad>"})


def test_the_old_forms_of_the_config_are_read(tmp_path):
    size = tiny.files()["tokenizer.json"]["added_tokens"][-1]["id"] + 1
    files = tiny.files() | {
        "tokenizer_config.json": {"eos_token": {"__type": "AddedToken", "content": "</s>"}},
        "special_tokens_map.json": {"bos_token": "<s>", "pad_token": "<pad>", "mask_token": "<mask>"},
        "added_tokens.json": {"<mask>": size},
    }
    result = validate(tiny.save(tmp_path, files))
    assert result.findings == []
    assert result.roles == {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "mask": "<mask>"}


@pytest.mark.parametrize("names", [["spiece.model"], ["vocab.json", "merges.txt"]])
def test_a_slow_vocabulary_gets_the_way_to_convert_it(tmp_path, names):
    result = validate(tiny.save(tmp_path, dict.fromkeys(names, '{"a": 0}')))
    assert not result.ok
    assert "save_pretrained" in result.findings[0].remedy


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        (b'{\n"model": ,}', "line 2"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b"[]", "not an object"),
        (b"[" * 10**5, "JSON"),
    ],
    ids=["syntax", "utf-16", "array", "deep"],
)
def test_an_unreadable_file_names_the_cause(tmp_path, content, shown):
    (tmp_path / "tokenizer.json").write_bytes(content)
    assert shown in validate(tmp_path).findings[0].message


def test_remote_code_is_never_run(mill, tmp_path):
    files = tiny.files() | {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    files["tokenizer_config.json"]["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
    mill.write("a.jsonl", ["text"])
    mill.run(tokenizer__path=tiny.save(tmp_path / "remote", files))
    assert not (tmp_path / "ran").exists()
    assert "auto_map" not in (mill.out / "tokenizer/tokenizer_config.json").read_text()


def places(value):
    for key in list(value)[:12] if isinstance(value, dict) else range(min(3, len(value))):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@settings(max_examples=400)
@given(st.data())
def test_any_damaged_field_gets_a_verdict_and_no_traceback(tmp_path_factory, data):
    files = tiny.files() | {"config.json": {"vocab_size": 300, "eos_token_id": 1}}
    files["tokenizer.json"]["post_processor"] = tiny.template("<s> $A </s>")
    files["tokenizer_config.json"]["added_tokens_decoder"] = {"0": {"content": "<s>", "special": True}}
    files = json.loads(json.dumps(files))
    owner, key = data.draw(st.sampled_from(list(places(files))))
    owner[key] = data.draw(
        st.sampled_from([None, True, -1, 7, 10**12, 0.5, "", "x", [], [[]], ["x"], {}, {"x": 1}, ...])
    )
    if owner[key] is ...:
        del owner[key]
    result = validate(tiny.save(tmp_path_factory.mktemp("damaged"), files))
    assert result.ok == all(finding.severity != "error" for finding in result.findings)


def test_an_added_letter_of_the_byte_alphabet_decodes_as_itself():
    tokenizer = tiny.files()["tokenizer.json"]
    tokenizer["added_tokens"].append(tiny.added(tokenizer["added_tokens"][-1]["id"] + 1, "für", False))
    compiled = compile_tokenizer(tokenizer)
    ids = compiled.encode("<s>a für b")
    assert compiled.decode(ids, skip_special_tokens=True) == "a für b"
    assert compiled.decode(ids, skip_special_tokens=False) == "<s>a für b"
