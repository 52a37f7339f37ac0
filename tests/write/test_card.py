"""`datasets.load_dataset` gives a pack's current rows by way of its card, and the pack has its tokenizer."""

import json

import datasets
import pytest
import yaml

from pipeline import MixSource
from tests.support import formats, tiny

pytestmark = pytest.mark.long


@pytest.fixture
def packed(mill):
    mill.keys |= {"pack__dir": mill.folder / "packed", "pack__strategy": "none", "workers": 1}
    return mill.folder / "packed"


def pack_documents(mill, count, **keys):
    mill.write("a.jsonl", [f"text number {number} of {count}" for number in range(count)])
    mill.run()
    return mill.pack(**keys)


def loaded(folder, cache):
    splits = datasets.load_dataset(str(folder), cache_dir=str(cache))
    return {name: split.to_list() for name, split in splits.items()}


def from_disk(folder):
    return {name: split.to_list() for name, split in datasets.load_from_disk(folder).items()}


def test_load_dataset_gives_the_current_rows_after_a_second_pack_despite_its_cache(mill, packed):
    cache = mill.folder / "cache"
    mill.keys["select__validation_fraction"] = 0.3
    pack_documents(mill, 20)
    first = loaded(packed, cache)
    assert first == from_disk(packed)
    pack_documents(mill, 25)
    second = loaded(packed, cache)
    assert second == from_disk(packed)
    assert len(second["train"]) + len(second["validation"]) == 25
    assert loaded(packed / "snapshots/000001", cache) == first


def test_a_split_without_rows_does_not_stop_load_dataset(mill, packed):
    pack_documents(mill, 3, select__validation_fraction=1e-9)
    assert len(loaded(packed, mill.folder / "cache")["train"]) == 3


def test_the_card_says_what_the_pack_was_made_of(mill, packed, tiny_tokenizer):
    pack_documents(mill, 2)
    mill.write("b.jsonl", ["x"])
    tokens = pack_documents(mill, 3, select__min_tokens=5).figures["splits"]["train"]["tokens"]
    card = (packed / "README.md").read_text()
    assert f"| output | `{mill.out}` | 2 |" in card
    assert f"| train | 3 | 3 | {tokens} |" in card
    assert "| length | 1 |" in card
    assert '"min_tokens": 5' in card
    assert f"`{tiny_tokenizer}`" in card


BODY = "# Our data\n\nAsk Zoë.\n\n---\n\nconfigs: none\n"
USERS_CARDS = {
    "no front matter": BODY,
    "empty front matter": f"---\n---\n{BODY}",
    "metadata": f"---\nlicense: mit  # asked legal\n---\n{BODY}",
    "a pattern": "---\nconfigs:\n  - config_name: default\n\n    data_files: train/*.arrow\n"
    f"license: mit  # asked legal\n---\n{BODY}",
    "braces": f"---\n{{license: mit}}\n---\n{BODY}",
    "windows": f"\ufeff---\nlicense: mit  # asked legal\n---\n{BODY}".replace("\n", "\r\n"),
}


@pytest.mark.parametrize("card", USERS_CARDS.values(), ids=USERS_CARDS)
def test_in_a_users_card_only_the_data_files_are_kept_current(mill, packed, card):
    packed.mkdir()
    (packed / "README.md").write_bytes(card.encode())
    (packed / ".gitattributes").write_text("*.arrow filter=lfs\n")
    for count in (2, 3):
        pack_documents(mill, count)
    assert len(loaded(packed, mill.folder / "cache")["train"]) == 3
    text = (packed / "README.md").read_bytes().decode()
    assert text.replace("\r\n", "\n").endswith(f"\n{BODY}")
    assert ("\r\n" in text) == ("\r\n" in card)
    assert ("license: mit" in text) == ("license: mit" in card)
    assert ("# asked legal" in text) == ("# asked legal" in card)
    assert mill.verify().ok
    assert mill.pack().up_to_date


def test_a_card_that_the_user_replaces_is_updated_without_a_new_result(mill, packed):
    for count in (2, 3):
        pack_documents(mill, count)
    other = {"config_name": "extra", "data_files": "extra.json"}
    (packed / "README.md").write_text(f"---\n{yaml.dump({'configs': [other, {'config_name': 'default'}]})}---\nMine.\n")
    assert mill.pack().up_to_date
    configs = yaml.safe_load((packed / "README.md").read_text().split("---")[1])["configs"]
    (file,) = json.loads((packed / "train/state.json").read_text())["_data_files"]
    assert configs[0] == other
    assert configs[1]["data_files"] == [{"split": "train", "path": [f"train/{file['filename']}"]}]


def test_our_description_is_updated_unless_the_user_has_edited_it(mill, packed):
    card = packed / "README.md"
    pack_documents(mill, 2)
    card.write_text(card.read_text() + "A note.\n")
    pack_documents(mill, 3)
    assert "snapshot 2 of a pack" in card.read_text()
    assert card.read_text().endswith("A note.\n")
    card.write_text(card.read_text().replace("# Packed training tokens", "# Ours"))
    pack_documents(mill, 4)
    assert "# Ours" in card.read_text()
    assert len(loaded(packed, mill.folder / "cache")["train"]) == 4


def test_a_card_with_broken_yaml_is_left_alone(mill, packed, caplog):
    pack_documents(mill, 2)
    (packed / "README.md").write_text("---\nlicense: [\n---\n")
    assert pack_documents(mill, 3).status == "published"
    assert (packed / "README.md").read_text() == "---\nlicense: [\n---\n"
    assert "front matter is not valid" in caplog.text


def template(tag):
    return "{% for m in messages %}" + tag + " {{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


def write_conversation(mill):
    messages = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hi there"}]
    mill.write("a.jsonl", formats.lines([{"messages": messages}]))


def test_a_mix_gets_the_template_that_made_its_conversations(mill, packed):
    mill.write("a.jsonl", ["plain text"])
    mill.run(output__dir=mill.folder / "text")
    write_conversation(mill)
    (mill.folder / "new.jinja").write_text(template("new"))
    mill.run(corpus__messages_field="messages", chat__template=mill.folder / "new.jinja")
    sources = {"text": MixSource(dir=str(mill.folder / "text")), "chat": MixSource(dir=str(mill.out))}
    path = mill.pack(mix__sources=sources).path
    for folder in (packed, mill.folder / path):
        assert (folder / "tokenizer/chat_template.jinja").read_text() == template("new")
        assert (folder / "tokenizer/tokenizer.json").read_bytes() == (
            mill.out / "tokenizer/tokenizer.json"
        ).read_bytes()


def test_a_template_that_was_chosen_by_name_becomes_the_default(mill, packed):
    files = tiny.files()
    files["tokenizer_config.json"]["chat_template"] = [
        {"name": name, "template": template(name)} for name in ("default", "rag")
    ]
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "tokenizer", files)
    write_conversation(mill)
    mill.run(corpus__messages_field="messages", chat__template="rag")
    mill.pack()
    assert (packed / "tokenizer/chat_template.jinja").read_text() == template("rag")
    assert "chat_template" not in json.loads((packed / "tokenizer/tokenizer_config.json").read_text())


def test_a_pack_follows_a_tokenizer_that_changes_while_the_rows_do_not(mill, packed):
    pack_documents(mill, 2)
    files = tiny.files()
    files["tokenizer_config.json"]["pad_token"] = "<|unused0|>"
    mill.keys["tokenizer__path"] = tiny.save(mill.folder / "changed", files)
    pack_documents(mill, 2)
    assert json.loads((packed / "tokenizer/tokenizer_config.json").read_text())["pad_token"] == "<|unused0|>"
