"""Follow a page of the manual as a reader does: save its files, and type its commands."""

import gzip
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

from tests.support import formats, needs, texts, tiny
from tests.support.needs import ROOT

TEMPLATE = (
    "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|user|>assistant\n{% endif %}"
)
ANSWERS = [f"Answer {number} is long." * 8 for number in range(16)]


def outside_make(**more):
    """The environment of a reader's shell. The tests themselves run under make."""
    from_make = ("MAKE", "MFLAGS", "ARGS", "OUT", "PACKED", "MEGATRON")
    own = {key: value for key, value in os.environ.items() if not key.startswith(from_make)}
    return own | {"PATH": f"{Path(sys.executable).parent}:{own['PATH']}"} | more


def block(page, language):
    (found,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return found


def wet_record(number, text, language, host):
    head = (
        f"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: https://{host}/\r\nWARC-Record-ID: page-{number}\r\n"
        f"WARC-Identified-Content-Language: {language}\r\nContent-Length: {len(text.encode())}\r\n\r\n"
    )
    return f"{head}{text}\r\n\r\n".encode()


def lay_out_inputs(folder):
    """What the guides say that the reader has. Page 1 is a copy, page 2 a leak, and the next three are junk."""
    tiny.save(folder / "model", tiny.files() | {"chat_template.jinja": TEMPLATE})
    words = texts.prose()
    plain = sorted({word.lower() for word in words if word.isalpha() and 3 < len(word) < 10})
    pages = [" ".join(random.Random(seed).sample(plain, 60)) + "." for seed in (0, *range(60))]
    pages[5:7] = ["Buy now, and pay nothing until May!", f"Write to ann@example.org about {pages[6]}"]
    menu = "Home\nNews\nSport\nWeather\nAbout us\nContact\n"
    crawl = [
        wet_record(n, f"{menu}{text}\n{menu}", "deu" if n == 3 else "eng", "spam.example" if n == 4 else "good.example")
        for n, text in enumerate(pages)
    ]
    turns = [[{"from": "human", "value": "Question? " * 5}, {"from": "gpt", "value": answer}] for answer in ANSWERS]
    talks = [json.loads(block("docs/guide-chat.md", "json")), *({"conversations": each} for each in turns)]
    files = {
        "crawl/a.warc.wet.gz": gzip.compress(b"".join(crawl)),
        "blocked.txt": b"spam.example",
        "raw/web/pages.jsonl": formats.lines({"id": f"page-{n}", "text": text} for n, text in enumerate(pages)),
        **{f"raw/code/{number}.py": text.encode() for number, text in enumerate(texts.real(8, 400))},
        "evals/quiz.jsonl": formats.lines([{"question": pages[2]}]),
        "sharegpt.json": json.dumps(talks).encode(),
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def follow(page, folder, *, with_errors=False, **environment):
    """Returns what the commands printed and, if asked, their logs and errors after that."""
    needs.costly("start other programs")
    text = (ROOT / page).read_text()
    for name, content in re.findall(r"Save this as `(.*?)`:\n\n```\w+\n(.*?)```", text, re.DOTALL):
        (folder / name).write_text(content)
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    environment = outside_make(**environment)
    done = subprocess.run(["bash", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "no effect" not in done.stderr, done.stdout + done.stderr
    return done.stdout + done.stderr if with_errors else done.stdout
