"""End a process at one of its writes as kill -9 would: at once, with no clean-up.

A file shows only when it is renamed into place, so renames and unlinks are all the steps that a reader can tell apart.
"""

import mmap
import os

from tests.support import needs

CRASHED = 77


def crash_at(number, action, steps=("replace", "rename", "unlink"), victim="driver"):
    """Run `action` in a child, of which the driver or a worker dies before a step. Returns whether one did."""
    needs.costly("kill a process at each of its writes")
    shared = memoryview(mmap.mmap(-1, 8)).cast("q")
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, CRASHED)
        return shared[0] > number
    driver, code = os.getpid(), 1

    def fatal(real):
        def call(*arguments, **options):
            if (os.getpid() == driver) == (victim == "driver"):
                shared[0] += 1
                if shared[0] == number + 1:
                    os._exit(CRASHED)
            return real(*arguments, **options)

        return call

    try:
        for step in steps:
            setattr(os, step, fatal(getattr(os, step)))
        action()
        code = 0
    finally:
        os._exit(code)
