"""Real text that every machine has, and strings that trip tokenizers."""

import json
import random
import sysconfig
from pathlib import Path

from tests.support import needs

AWKWARD = [
    *(" ", "  ", "    ", " " * 31, "\t", "\t\t", "\n", "\n\n\n", "\r\n", "\r", "\x0b", "\x0c", "\x1c", "\x85"),
    *("\xa0", "\u2003", "\u2028", "\u3000", "\u200b", "\ufeff", "\x00", "\x7f", "\ufffd", "▁", "Ġ"),
    *("word", " the", "It's", "we'LL", "'s", "1234567", "3.14", "__init__", "a" * 150, "-" * 70, "##ing", "<0x0A>"),
    *("é", "e\u0301", "\u0301", "a\u0328\u0301", "ß", "İ", "ﬁ", "Ⅷ", "①", "Å", "한국어", "\u1112\u1161\u11ab"),
    *("日本語の文", "Привет", "مرحبا", "नमस्ते", "ไทย", "👩‍👩‍👧", "🇩🇪", "\U0001f9ea"),
    *("<s>", "</s>", "<unk>", "<pad>", "<mask>", "[CLS]", "[SEP]", "[UNK]", "<|endoftext|>", "<extra_id_0>"),
    *("<|user|>", "<|/user|>", "<|unused0|>", "<|endof", "</", "<<s>>"),
]


def awkward(count, seed=0, pieces=AWKWARD):
    """Each piece alone, then seeded mixes of them."""
    rng = random.Random(seed)
    return [*pieces, *("".join(rng.choices(pieces, k=rng.randint(2, 14))) for _ in range(count))]


def real(count=20, characters=6000):
    """Code and prose from the standard library."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return [path.read_text("utf-8")[:characters] for path in paths[:count]]


def prose():
    """The words of Python's built-in help: about 60,000."""
    from pydoc_data.topics import topics

    return " ".join(dict.fromkeys(topics.values())).split()


def english():
    """Whole English documents: the long answers of real conversations."""
    talks = json.loads(needs.shared("chat-data/messages-plain.json").read_text())
    return [turn["content"] for talk in talks for turn in talk["messages"] if len(turn["content"]) > 200][:800]
