"""End a run at one of its writes as kill -9 would: at once, with no clean-up.

A file shows only when it is renamed into place, so renames and unlinks are all the steps that there are.
"""

import os
from itertools import count

CRASHED = 77


def crash_at(number, action):
    """Run `action` in a child that dies before its `number`th rename or unlink. Returns whether it did."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, CRASHED)
        return code == CRASHED
    calls, driver, code = count(), os.getpid(), 1

    def fatal(real):
        def call(*arguments, **options):
            if os.getpid() == driver and next(calls) == number:
                os._exit(CRASHED)
            return real(*arguments, **options)

        return call

    try:
        os.replace, os.rename, os.unlink = map(fatal, (os.replace, os.rename, os.unlink))
        action()
        code = 0
    finally:
        os._exit(code)
