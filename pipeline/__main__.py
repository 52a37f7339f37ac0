"""The `tokenmill` command, also run as `python -m pipeline`."""

import gc
import os
import sys
from contextlib import suppress


def prepare_process() -> None:
    # Nothing here multiplies matrices, and OpenBLAS would start a thread for every core.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and tokenizer files make many objects and no garbage; collecting is a tenth of start-up.
    gc.set_threshold(200_000, 50, 50)


def main() -> None:
    prepare_process()
    from pipeline.cli.app import run_command_line

    code = run_command_line(sys.argv[1:])
    # Every file is closed by now, and freeing the tokenizers piece by piece takes a tenth of a second.
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
