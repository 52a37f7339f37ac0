"""The evidence on which a tokenizer may be given to gigatoken."""

import functools
import unicodedata

from pipeline.tokenizer.selection import choose_engines
from pipeline.tokenizing.tokenizer import load_tokenizer
from tests.support import texts
from tests.support.mill import configure


@functools.cache
def every_code_point():
    """Each one beside a letter, a digit and a sign, which shows the class that it is taken for.

    Assigned points go few to a text, since one that is handed to `tokenizers` takes its text along.
    """
    points = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    kinds = {True: [], False: []}
    for point in points:
        kinds[unicodedata.category(point) in ("Cn", "Co")].append(point)
    assigned, vacant = kinds[False], kinds[True]
    return [
        *("".join(f"a{c}s1{c}1.{c}." for c in assigned[n : n + 8]) for n in range(0, len(assigned), 8)),
        *("".join(vacant[n : n + 4096]) for n in range(0, len(vacant), 4096)),
    ]


def assert_engines_agree(folder):
    marks = [chr(point) for point in range(0x2100) if unicodedata.combining(chr(point))]
    for mode in ("text", "match"):
        config = configure(tokenizer__path=folder, encode__special_tokens=mode)
        spec = load_tokenizer(config, for_run=True).spec
        engines = choose_engines(spec, config.encode)
        assert engines.active.name == "gigatoken", engines.reason
        given = [
            *texts.real(),
            *texts.awkward(1500, 1, [*texts.AWKWARD, *list(spec.added)[:40]]),
            *texts.awkward(500, 2, [*marks[::7], *"aeoA =<" * 10]),
            *(every_code_point() if mode == "text" else ()),
        ]
        if not engines.agree(given):
            raise AssertionError([text for text in given if not engines.agree([text])][:5])
