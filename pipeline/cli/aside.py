"""Call a function in a forked process.

Hydra runs there: it changes `sys.argv`, the environment and the YAML loader, and takes as long to
import as our own libraries do. A thread would neither contain the one nor overlap the other.
"""

import os
import pickle
import sys
from collections.abc import Callable
from typing import TypeVar

from pipeline.errors import WorkerError

T = TypeVar("T")


def aside(function: Callable[[], T], *, meanwhile: Callable[[], object]) -> T:
    """The result of `function`, or its exception. The child ends by itself, even if we are killed."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.close(reading)
            outcome: object
            try:
                outcome = function()
            except BaseException as error:
                outcome = error
            sys.stdout.flush()
            with open(writing, "wb") as sink:
                pickle.dump(outcome, sink)
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as source:
        meanwhile()
        data = source.read()
    os.waitpid(child, 0)
    if not data:
        raise WorkerError("The process that reads the configuration was killed.", "Run again.")
    result: T = pickle.loads(data)
    if isinstance(result, BaseException):
        raise result
    return result
