"""From the words of a command line to an exit code."""

import json
import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NoReturn, TypeVar

import pipeline
from pipeline.cli.commands import COMMANDS, command_help, help_text
from pipeline.config import Config
from pipeline.errors import ConfigError, TokenmillError, WorkerError, from_os_error, printable
from pipeline.progress import log, log_to_stderr
from pipeline.version import FORMAT_VERSION

T = TypeVar("T")


class _Termination:
    """Makes SIGTERM act as Ctrl-C does. Native code such as Ray's passes on no other exception from a signal."""

    has_come = False

    def __call__(self, *_: object) -> NoReturn:
        self.has_come = True
        raise KeyboardInterrupt


def _stop_again(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops an exception that a signal raises inside a callback, such as those around a fork."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.01)  # starting a thread would wait, and the signal be lost in here
    else:
        sys.__unraisablehook__(lost)


def run_command_line(words: list[str]) -> int:
    if not words or words[0] == "help" or {"-h", "--help"} & set(words):
        print(next((command_help(word) for word in words if word in COMMANDS), None) or help_text(), end="")
        return 0 if words else ConfigError.exit_code
    if "--version" in words:
        print(f"tokenmill {pipeline.__version__}")
        return 0
    termination = _Termination()
    signal.signal(signal.SIGTERM, termination)
    sys.unraisablehook = _stop_again
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log_to_stderr()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return _run(words)
    except TokenmillError as error:
        if "format=json" in words:
            print(json.dumps(_as_result(error), indent=1))
        return _fail(error)
    except KeyboardInterrupt:
        print("\nStopped. Finished parts are kept: run the same command to go on.", file=sys.stderr)
        return 128 + (signal.SIGTERM if termination.has_come else signal.SIGINT)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _fail(from_os_error(error))


def _fail(error: TokenmillError) -> int:
    print(f"error: {printable(str(error))}", file=sys.stderr)
    return error.exit_code


def _as_result(error: TokenmillError) -> dict[str, object]:
    return {
        "format_version": FORMAT_VERSION,
        "error": error.message,
        "remedy": error.remedy,
        "exit_code": error.exit_code,
    }


def _read(words: list[str]) -> tuple[str, bool, list[Config]]:
    from pipeline.cli.arguments import parse_arguments
    from pipeline.cli.compose import compose
    from pipeline.cli.keys import check_sweep, idle_keys

    arguments = parse_arguments(words)
    configs = compose(arguments)
    check_sweep(arguments.command, configs)
    for warning in dict.fromkeys(w for config in configs for w in idle_keys(arguments.command, arguments.keys, config)):
        log.warning("%s", warning)
    return arguments.command, arguments.multirun, configs


def _warm_up() -> None:
    """Load what a run needs, which takes about as long as Hydra does."""
    for module in ("pipeline.cli.text", "pipeline.stages.tokenize", "pyarrow.parquet", "pyarrow.compute", "gigatoken"):
        import_module(module)
    import_module("pipeline.report.html").template()


def _run(words: list[str]) -> int:
    command, multirun, configs = aside(partial(_read, words), meanwhile=_warm_up)
    from pipeline.cli.text import as_json, as_text, exit_code

    stage = getattr(pipeline, "statistics" if command == "stats" else command)
    results: list[Any] = []
    codes = [0]
    for config in configs:  # one job of a sweep may fail, and the others still run
        try:
            result = stage(config)
        except (TokenmillError, OSError) as cause:
            error = from_os_error(cause) if isinstance(cause, OSError) else cause
            codes.append(_fail(error))
            results.append(_as_result(error))
            continue
        codes.append(exit_code(result))
        results.append(result)
        if config.format != "json":
            print(as_text(command, result, config), flush=True)
    if configs and configs[0].format == "json":
        print(as_json(results if multirun else results[0]), flush=True)
    return next(filter(None, codes), 0)


def aside(function: Callable[[], T], *, meanwhile: Callable[[], object]) -> T:
    """Call a function in a forked process.

    Hydra runs there: it changes `sys.argv`, the environment and the YAML loader, and takes as long to
    import as our own libraries do. A thread would neither contain the one nor overlap the other.

    The result of `function`, or its exception. The child ends by itself, even if we are killed.
    """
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
