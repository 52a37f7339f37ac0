"""Call a function in a forked process, while this process does something else.

The command line runs Hydra this way, for two reasons. Hydra changes `sys.argv`, the environment and PyYAML's loader,
and those changes end with the child. And importing Hydra takes as long as importing our own libraries, so the two
imports can overlap. A thread would do neither.
"""

import os
import pickle
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from pipeline.errors import WorkerError

T = TypeVar("T")


def run_in_subprocess(function: Callable[[], T], *, meanwhile: Callable[[], object]) -> T:
    """Call `function` in a child and `meanwhile` here. Return the result of `function`, or raise its exception."""
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(read_end)
        _answer_and_exit(function, write_end)

    os.close(write_end)
    with open(read_end, "rb") as pipe:
        meanwhile()
        pickled = pipe.read()
    os.waitpid(child, 0)
    if not pickled:
        raise WorkerError("The process that reads the configuration was killed.", "Run the command again.")
    outcome: T = pickle.loads(pickled)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _answer_and_exit(function: Callable[[], object], write_end: int) -> NoReturn:
    """Send the function's result or exception to the parent. The child never waits, so it ends if the parent dies."""
    try:
        try:
            outcome = function()
        except BaseException as error:  # This includes the `SystemExit` of Hydra's own flags.
            outcome = error
        sys.stdout.flush()
        with open(write_end, "wb") as pipe:
            pickle.dump(outcome, pipe)
    finally:
        # Whatever happened, the child must not return into the parent's code.
        os._exit(0)
