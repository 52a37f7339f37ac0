"""The evidence on which a tokenizer may be given to gigatoken."""

import functools
import unicodedata
from unittest import mock

from pipeline import EncodeConfig
from pipeline.build.tokenizer import load_tokenizer
from pipeline.tokenizer.engines import routing
from pipeline.tokenizer.engines.choice import choose_engines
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


def assert_engines_agree(folder, engine="gigatoken"):
    marks = [chr(point) for point in range(0x2100) if unicodedata.combining(chr(point))]
    spec = load_tokenizer(configure(tokenizer__path=folder), for_run=True).spec
    added = [*list(spec.added)[:30], *list(spec.added)[-30:]]
    for mode in ("text", "match"):
        engines = choose_engines(spec, EncodeConfig(special_tokens=mode))
        assert engines.active.name == engine, engines.reason
        mixes = texts.awkward(1500, 1, [*texts.AWKWARD, *added, *added])
        given = [
            *texts.real(),
            "",
            *mixes,
            *(spaces + text for spaces in (" ", "  ") for text in mixes[:250]),
            *texts.awkward(500, 2, [*marks[::7], *"aeoA =<>" * 10, *added[:9]]),
            *(every_code_point() if mode == "text" else ()),
        ]
        assert_same(engines, given)
        # Every safe place is then a cut.
        with mock.patch.multiple(routing, PIECE_BYTES=3, _MARGIN=2):
            assert_same(
                engines,
                [
                    *texts.real(2, 1500),
                    *mixes[-400:],
                    *texts.awkward(300, 3, [*"ab日é \n" * 9, *added, *texts.AWKWARD]),
                ],
            )


def assert_same(engines, given):
    if not engines.agree(given):
        raise AssertionError([text for text in given if not engines.agree([text])][:5])
