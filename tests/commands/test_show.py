"""`show` finds what a slow search finds, and prints it so that nothing is mistaken or drives the terminal."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import datasets
import pytest
from msgspec import to_builtins

from pipeline import MixSource
from pipeline.errors import ConfigError
from pipeline.selection import documents
from pipeline.write import rows as packed_rows
from tests.support import formats, needs, texts, tiny
from tests.support.browser import opened
from tests.support.mill import COMMAND, contents

TEXTS = ["the end", "a\n\n\tb    </s>", "日本 \x1b[31m\x07\x9b\u202e ⟦x⟧│·", "in the middle"]


@pytest.fixture(scope="module")
def shown(new_mill):
    mill = new_mill()
    mill.write("a.jsonl", formats.lines({"id": f"doc-{n}", "text": text} for n, text in enumerate(TEXTS)))
    mill.write("b/c.jsonl", formats.lines([{"text": ""}, {"id": "1e3", "text": "the ${end}"}]))
    mill.run()
    return mill


@pytest.mark.parametrize(
    ("keys", "places"),
    [
        ({"show__limit": 2}, ["a0", "a1"]),
        ({"show__id": "doc-2"}, ["a2"]),
        ({"show__id": "1e3"}, ["b1"]),
        ({"show__id": "doc"}, []),
        ({"show__source": "b/c.jsonl"}, ["b1"]),
        ({"show__source": "a.jsonl", "show__row": 1}, ["a1"]),
        ({"show__source": "b/c.jsonl", "show__row": 0}, []),
        ({"show__text": "he "}, ["a0", "a3", "b1"]),
        ({"show__text": "${end}"}, ["b1"]),
        ({"show__text": "</s>"}, ["a1"]),
        ({"show__text": "\n\t"}, ["a1"]),
        ({"show__text": "theend"}, []),
        ({"show__text": "a b"}, ["a1"]),
        ({"show__text": "a  b"}, []),
        ({"show__text": "the", "show__row": 3}, ["a3"]),
        ({"show__token": " the"}, ["a3"]),
        ({"show__token": "Ġthe"}, ["a3"]),
        ({"show__token": str(tiny.EOS), "show__source": "b/c.jsonl"}, ["b1"]),
        ({"show__token": "<pad>"}, []),
    ],
)
def test_documents_are_found(shown, keys, places):
    is_tricky = keys.keys() == {"show__id"} or "$" in keys.get("show__text", "")
    result = (
        json.loads(shown.cli("show", format="json", **keys).stdout) if is_tricky else to_builtins(shown.show(**keys))
    )
    found, rows = result["documents"], {(row["source"], row["row"]): row for row in shown.rows()}
    assert [f"{document['source'][0]}{document['row']}" for document in found] == places
    for document in found:
        row = rows[document["source"], document["row"]]
        assert (document["id"], document["input_ids"]) == (row["id"], row["input_ids"])
        assert document["text"] == (TEXTS[row["row"]] if row["source"] == "a.jsonl" else "the ${end}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"show__source": "c.jsonl"}, "such as b/c.jsonl"),
        ({"show__token": "two words"}, "show.text"),
        ({"show__token": "9999"}, "id below"),
        ({"show__index": 0}, "pack.dir is not set"),
        ({"show__index": 0, "pack__dir": "nowhere"}, "not a pack"),
        ({"output__dir": None, "pack__dir": "nowhere"}, "show.index"),
    ],
)
def test_a_wrong_choice_is_explained(shown, keys, message):
    with pytest.raises(ConfigError, match=message):
        shown.show(**keys)


def test_kinds_of_token_differ_without_colour_and_control_characters_are_spelled(shown):
    lines = shown.cli("show", show__source="a.jsonl").stdout.splitlines()
    assert lines[3:7] == [
        "a.jsonl, row 1, id doc-1: 10 tokens",
        "     0   a│⟨↵↵⟩",
        "     2   ⟨→⟩│b│⟨·×4⟩│<│/│s│>│⟦</s>⟧",
        "",
    ]
    assert all(line.isprintable() for line in lines)
    assert r"\xe6│\x97│日│" in lines[8]
    assert r"\x1b│[" in lines[8]
    assert r"\u27e6" in "".join(lines[8:10])


def test_a_terminal_gets_our_colours_and_no_other_escape(shown):
    def on_terminal(**environment):
        ours, theirs = pty.openpty()
        words = [*COMMAND, "show", f"output.dir={shown.out}", "show.id=doc-2"]
        subprocess.run(words, stdout=theirs, check=True, env=os.environ | {"TERM": "xterm"} | environment)
        return os.read(ours, 1 << 16).decode().replace("\r\n", "")

    coloured, plain = on_terminal(NO_COLOR=""), on_terminal(NO_COLOR="1")
    assert "\x1b[1;35m⟦</s>⟧" in coloured
    assert plain.isprintable()
    assert re.sub(r"\x1b\[(0|36|1;35)m", "", coloured) == plain


def test_the_loss_mask_is_drawn_in_an_output_and_in_a_pack(mill):
    mill.write("a.jsonl", formats.lines([{"text": "ab", "answer": "cd"}]))
    mill.run(corpus__completion_field="answer")
    mill.pack(pack__dir=mill.folder / "pack", pack__length=8, pack__pad=True)
    for keys in ({}, {"pack__dir": mill.folder / "pack", "show__index": 0}):
        printed = mill.cli("show", **keys).stdout
        assert "5 tokens, 3 trained on\n     0 - a│b\n     2 + c│d│⟦</s>⟧\n" in printed
    assert "3 tokens of padding" in printed


def test_a_place_is_found_in_any_part_and_in_an_archive(mill):
    mill.write("a.jsonl", [f"text {number}" * (number % 4 > 0) for number in range(60)])
    with zipfile.ZipFile(mill.corpus / "b.zip", "w") as archive:
        archive.writestr("z.txt", "last"), archive.writestr("m.txt", "first")
    mill.write("b.zip-2.txt", "sorts before the members")
    mill.run(corpus__split_mb=0.0002)
    assert len(mill.json("manifest")["parts"]) > 5
    for row in mill.rows()[::4] + mill.rows()[-3:]:
        (found,) = mill.show(show__source=row["source"], show__row=row["row"]).documents
        assert found.input_ids == row["input_ids"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "tinyllama-v1.1", "deepseek-coder-finetune"])
def test_real_tokenizers_give_their_own_text_and_find_any_substring(new_mill, name):
    mill, corpus = new_mill(needs.tokenizer(name)), [*texts.real(2, 500), "Wörld of Unbelievable things, in 日本"]
    mill.write("a.jsonl", corpus)
    mill.run(encode__bos=False, encode__eos=False)
    decode = mill.decode
    assert [d.text for d in mill.show().documents] == [
        decode(r["input_ids"], skip_special_tokens=False) for r in mill.rows()
    ]
    for text in ("Unbelievable things", "lievable thin", "rld of Un", " things, in"):
        assert [document.row for document in mill.show(show__text=text).documents] == [2], text
    if name in ("bert", "t5"):
        with pytest.raises(ConfigError, match="cannot spell"):
            mill.show(show__text="🦄")


@pytest.mark.parametrize(("strategy", "file_bytes"), [("concat", 2**30), ("best_fit", 2**30), ("concat", 100)])
def test_every_piece_of_a_packed_row_is_traced_to_its_document(mill, monkeypatch, strategy, file_bytes):
    monkeypatch.setattr(documents, "WINDOW", 1500)
    monkeypatch.setattr(packed_rows, "FILE_BYTES", file_bytes)
    monkeypatch.setattr(packed_rows, "_BATCH_TOKENS", 200)
    mill.write("a.jsonl", formats.lines({"id": n, "text": text[: 20 + 9 * n]} for n, text in enumerate(texts.real(24))))
    mill.run()
    sources = {name: MixSource(dir=mill.out, epochs=1) for name in ("one", "two")}
    mill.keys["pack__dir"] = mill.folder / "pack"
    figures = mill.pack(
        pack__strategy=strategy, pack__length=96, select__validation_fraction=0.2, mix__sources=sources
    ).figures
    assert len(figures["index"]["train"]) > 1
    originals = {row["id"]: row["input_ids"] for row in mill.rows()}
    for split, rows in datasets.load_from_disk(mill.folder / "pack").items():
        for number, row in enumerate(rows):
            pieces = mill.show(show__index=number, show__split=split).documents
            assert [id for piece in pieces for id in piece.input_ids] == row["input_ids"]
            for piece in pieces:
                assert originals[piece.id][piece.start :][: len(piece.input_ids)] == piece.input_ids
                assert (piece.source, piece.row) == ("a.jsonl", int(piece.id))
                assert piece.name in (sources if split == "train" else [split.removeprefix("validation_")])
    for keys, message in (
        ({"show__index": 999}, "past the end"),
        ({"show__index": 0, "show__split": "x"}, "It has: train"),
    ):
        with pytest.raises(ConfigError, match=message):
            mill.show(**keys)


def test_a_packed_row_needs_neither_the_other_rows_nor_the_output(mill, monkeypatch, caplog):
    monkeypatch.setattr(documents, "WINDOW", 1500)
    mill.write("a.jsonl", texts.real(20, 200))
    mill.run()
    mill.keys |= {"pack__dir": mill.folder / "pack", "show__index": 0, "output__dir": None}
    mill.pack(output__dir=mill.out, pack__length=64)
    whole = mill.show().documents
    others = [*sorted(mill.folder.glob("pack/train/*.arrow"))[1:], *sorted(mill.folder.glob("pack/index/*"))[1:]]
    for path in (*others, *mill.out.glob("parts/*")):
        path.unlink()
    assert others
    assert mill.show().documents == whole
    assert whole[0].text
    moved = mill.out.rename(mill.folder / "moved")
    assert mill.show(output__dir=moved).documents == whole
    assert [(d.row, d.text) for d in mill.show().documents] == [(d.row, None) for d in whole]
    assert "only ids are shown" in caplog.text
    assert str(whole[0].input_ids[0]) in mill.cli("show").stdout


def test_a_pack_of_the_first_release_shows_its_pieces_and_verifies(mill):
    shutil.copytree(needs.ROOT / "tests/fixtures/format-1-derived", mill.folder, dirs_exist_ok=True)
    mill.keys |= {"pack__dir": mill.folder / "pack", "output__dir": mill.folder / "output"}
    before, row = contents(mill.folder), datasets.load_from_disk(mill.folder / "pack")["train"][1]
    pieces = mill.show(show__index=1).documents
    assert [len(piece.input_ids) for piece in pieces] == row["seq_lengths"]
    assert pieces[0].source is None
    assert pieces[0].text
    assert mill.verify(export__dir=mill.folder / "export").ok
    assert contents(mill.folder) == before


@pytest.mark.slow
def test_each_example_comes_with_a_command_that_opens_it(mill):
    names = ["it's ${a} $(touch ran) é.jsonl", "line\nend\x1b.jsonl", "'quoted'"]
    for name in names:
        mill.write(name, ["nothing", f"<pad> in {name}"])
    result = mill.run(corpus__format="jsonl")
    with opened(mill.out / "report.html", 360) as page:
        in_report = page.locator(".command").all_inner_texts()
    (places,) = (token["places"] for token in result.stats["special_tokens"] if token["places"])
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for commands, folder in ((in_report, "/"), ([place["show"] for place in places], mill.out)):
        script = "\n".join(f"{command} format=json | tr -d '\\n'; echo" for command in commands)
        printed = subprocess.check_output(["bash", "-c", script], cwd=folder, env=os.environ | path, text=True)
        found = [[document["text"] for document in json.loads(line)["documents"]] for line in printed.splitlines()]
        assert found == [[f"<pad> in {name}"] for name in sorted(names)]
    assert not (mill.out / "ran").exists()
