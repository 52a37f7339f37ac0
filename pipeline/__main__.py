"""The `tokenmill` command, also run as `python -m pipeline`.

This module only makes the process start and end quickly. `pipeline.cli.app` does the work.
"""

import gc
import os
import sys
from contextlib import suppress


def main() -> None:
    prepare_process()
    from pipeline.cli.app import run_command_line

    code = run_command_line(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
    # Skip Python's shutdown. Every file is closed by now, and freeing the tokenizers would take a tenth of a second.
    os._exit(code)


def prepare_process() -> None:
    """Make the settings that must come before the large libraries are imported."""
    # Nothing here multiplies matrices, and NumPy's OpenBLAS would start a thread for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Collect garbage rarely. Imports and tokenizer files make many objects that all stay alive, and examining them
    # again and again would take a tenth of the start-up time.
    gc.set_threshold(200_000, 50, 50)


if __name__ == "__main__":
    main()
