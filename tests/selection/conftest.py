import pytest

from pipeline.selection.words.quality import measure
from pipeline.selection.words.runs import Words
from pipeline.selection.words.sketches import sketch
from pipeline.selection.words.texts import Texts


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_loaded():
    """Workers that are forked from now on inherit Numba and most kernels, which saves each of them half a second."""
    texts = Texts.of_strings(["a"])
    measure(texts)
    sketch(Words.of(texts).hashes)
