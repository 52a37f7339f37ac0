"""Run one command line, from its words to an exit code.

1. `--help` and `--version` are answered at once, before any large library is imported.
2. A child process parses the words and runs Hydra, which gives one `Config` for each job. There are several jobs only
   in a sweep. Meanwhile this process imports the libraries that a run needs.
3. The command's function is called with each `Config`, and its result is printed as text or as JSON.

An expected failure is printed as a message without a traceback, and has the exit code of its class in `errors.py`. A
signal gives 128 plus its number, as in a shell. The imports inside functions keep steps 1 and 2 fast.
"""

import json
import logging
import os
import signal
import sys
from dataclasses import asdict
from functools import partial
from importlib import import_module
from typing import NamedTuple

import pipeline
from pipeline.cli.forked import run_in_subprocess
from pipeline.config import COMMANDS, Config
from pipeline.errors import (
    ConfigError,
    GateError,
    SigtermHandler,
    TokenmillError,
    exit_code_of,
    from_os_error,
    printable,
)
from pipeline.progress import log, log_to_stderr
from pipeline.version import FORMAT_VERSION


class _Request(NamedTuple):
    """What a command line asks for."""

    command: str
    is_sweep: bool
    configs: list[Config]


def run_command_line(words: list[str]) -> int:
    """Do what the words after `tokenmill` say, and return the exit code."""
    if not words or words[0] == "help" or "-h" in words or "--help" in words:
        _print_help(words)
        return 0 if words else ConfigError.exit_code
    if "--version" in words:
        print(f"tokenmill {pipeline.__version__}")
        return 0

    signal.signal(signal.SIGTERM, SigtermHandler())
    sys.unraisablehook = _repeat_lost_interrupt
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log_to_stderr()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        request = run_in_subprocess(partial(_read_request, words), meanwhile=_import_libraries)
        return _run_jobs(request)
    except TokenmillError as error:
        # There may be no `Config` to ask for the format.
        if "format=json" in words:
            print(json.dumps(_error_as_result(error), indent=1))
        _tell_monitoring(words, error)
        return _report(error)
    except KeyboardInterrupt as interrupt:
        print("\nStopped. Finished parts are kept: run the same command to go on.", file=sys.stderr)
        return exit_code_of(interrupt)
    except BrokenPipeError:
        # The reader has left, as `| head` does. What is still buffered goes nowhere, so that flushing cannot fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _report(from_os_error(error))


def _tell_monitoring(words: list[str], error: TokenmillError) -> None:
    """Write `metrics.file` for a command line that could not be read.

    There is no `Config`, so this works only if the key is among the words, and not if it is in a config file.
    """
    values = dict(word.split("=", 1) for word in words if "=" in word)
    if values.get("metrics.file", "null") != "null":
        from pipeline.build.metrics import report_failure

        report_failure(values["metrics.file"], values.get("output.dir"), error)


def _print_help(words: list[str]) -> None:
    from pipeline.cli.help import command_help, overview_help

    commands = [word for word in words if word in COMMANDS]
    print(command_help(commands[0]) if commands else overview_help(), end="")


def _read_request(words: list[str]) -> _Request:
    """Parse the command line, run Hydra, and warn of keys without effect. This runs in the child process."""
    from pipeline.cli.arguments import parse_arguments
    from pipeline.cli.compose import compose
    from pipeline.cli.keys import check_sweep, idle_keys

    arguments = parse_arguments(words)
    configs = compose(arguments)
    check_sweep(arguments.command, configs)
    warnings = []
    for config in configs:
        warnings += idle_keys(arguments.command, arguments.keys, config)
    for warning in dict.fromkeys(warnings):  # The jobs of a sweep mostly have the same ones.
        log.warning("%s", warning)
    return _Request(arguments.command, arguments.multirun, configs)


def _import_libraries() -> None:
    """Load what a run will need. This takes about as long as Hydra does in the child."""
    for module in (
        "pipeline.cli.text",
        "pipeline.commands.tokenize",
        "pyarrow.parquet",
        "pyarrow.compute",
        "gigatoken",
    ):
        import_module(module)
    import_module("pipeline.report.html").preload_report()


def _run_jobs(request: _Request) -> int:
    """Run each job and print its result. One that fails stops no other, and the first failure sets the exit code."""
    from pipeline.cli.text import as_json, as_text, exit_code

    function = getattr(pipeline, COMMANDS[request.command].function_name)
    results: list[object] = []
    codes = []
    for config in request.configs:
        try:
            result = function(config)
        except (TokenmillError, OSError) as cause:
            error = from_os_error(cause) if isinstance(cause, OSError) else cause
            codes.append(_report(error))
            results.append(_error_as_result(error))
            continue
        codes.append(exit_code(result))
        results.append(result)
        if config.format != "json":
            print(as_text(request.command, result, config), flush=True)

    # JSON is printed last, because the whole of stdout must be one value.
    if request.configs and request.configs[0].format == "json":
        print(as_json(results if request.is_sweep else results[0]), flush=True)
    failures = [code for code in codes if code]
    return failures[0] if failures else 0


def _report(error: TokenmillError) -> int:
    """Print an error, and return its exit code."""
    print(f"error: {printable(str(error))}", file=sys.stderr)
    return error.exit_code


def _error_as_result(error: TokenmillError) -> dict[str, object]:
    """Return what `format=json` prints in place of a result."""
    result: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "error": error.message,
        "remedy": error.remedy,
        "exit_code": error.exit_code,
    }
    if isinstance(error, GateError):
        result |= {"gates": [asdict(gate) for gate in error.gates], "report": error.report}
    return result


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Raise a `KeyboardInterrupt` again that Python has dropped.

    If a signal arrives inside a callback that cannot raise, such as those that run around a fork, Python only reports
    the exception to this hook, and the program would go on. So we have a timer raise it again a moment later.
    """
    if isinstance(lost.exc_value, KeyboardInterrupt):
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # A thread would not do as the timer. Starting one waits, so its signal could arrive in here and be lost too.
        signal.setitimer(signal.ITIMER_REAL, 0.01)
    else:
        sys.__unraisablehook__(lost)
