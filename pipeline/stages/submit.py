"""`executor=slurm`: freeze the plan, submit it, and what its jobs then do."""

import os
import pickle
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path

import msgspec

from pipeline import errors
from pipeline.config import Config
from pipeline.corpus.listing import Listing
from pipeline.corpus.shard import present_stamp
from pipeline.corpus.units import Unit, share
from pipeline.errors import BusyError, ConfigError, TokenmillError, WorkerError, from_os_error, plural, redact, some
from pipeline.executors import slurm
from pipeline.executors.slurm import Submission
from pipeline.progress import Progress, log, log_to_stderr
from pipeline.stages.build import Baseline, Build, ValidTokenizer
from pipeline.stages.refresh import make_share, refresh
from pipeline.stages.results import RunResult
from pipeline.store.disk import DiskStorage
from pipeline.store.output import Output
from pipeline.store.parts import PARTS, owner_of, receipt_path, slot_in, slot_of
from pipeline.store.recipe import digest

_PLAN = "plan.pickle"
_RESULT = "result.json"
_LOCK_WAIT_SECONDS = 600
_QUEUE_ERRORS = 10


@dataclass(frozen=True)
class _Frozen:
    directory: str
    tokenizer: ValidTokenizer
    listing: Listing
    shares: list[list[Unit]]


class _Failure(msgspec.Struct):
    kind: str
    message: str
    remedy: str


def check_submittable(config: Config) -> None:
    slurm.check_available()
    if secret := [path for path in config.corpus.paths() if redact(path) != path]:
        raise ConfigError(
            f"corpus.path={secret[0]} carries a password or a signature, which a submission would store on disk.",
            "Use task.index and task.count in an sbatch script of your own, or credentials from the environment.",
        )


def submit(build: Build) -> tuple[RunResult, list[Unit]]:
    """Returns the units that the tasks will make too. With none missing, nothing is queued."""
    made = build.inventory().made(build.units)
    missing = [unit for unit in build.units if unit not in made]
    if not missing:
        return refresh(build), []
    options, storage = build.config.executor, build.output.storage
    engines = build.worker.engines  # a forced engine that cannot work fails here, not in every task
    log.info("engine: %s (%s)", engines.active.name, engines.reason)
    shares = [units for units in share(missing, min(options.tasks, len(missing), slurm.most_tasks())) if units]
    name = f"tokenmill-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
    default = storage.folder / "slurm" if isinstance(storage, DiskStorage) else Path(".tokenmill-slurm")
    folder = Path(options.log_dir or default).absolute() / name
    folder.mkdir(parents=True)
    (folder / _PLAN).write_bytes(pickle.dumps(_Frozen(os.getcwd(), build.tokenizer, build.listing, shares)))
    build.baseline.digests.save(build.listing.shards, only_if_costly=True)
    tasks = [partial(_task, folder, index) for index in range(len(shares))]
    submission = slurm.submit(build.output, name, folder, options, build.config.workers, tasks, _publisher)
    log.info(
        "submitted %s as job %s, and job %s to publish; logs are in %s",
        plural(len(shares), "task"),
        submission.array_job,
        submission.publish_job,
        folder,
    )
    result = RunResult(status="submitted", output=build.output.root, made=0, reused=len(made), submission=submission)
    return result, missing


def wait(build: Build, submission: Submission, units: list[Unit]) -> RunResult:
    sizes = {slot_of(unit, digest(build.recipe)): unit.size for unit in units}
    started, failures, earlier = time.monotonic(), 0, _receipts(build.output)
    try:
        with Progress("tokenizing on Slurm", sum(sizes.values())) as progress:
            while True:
                try:
                    if not slurm.queued(submission.name):
                        break
                    progress.advance(sum(sizes.pop(slot_in(id), 0) for id in _receipts(build.output) - earlier))
                    failures = 0
                except TokenmillError as error:  # a busy controller is no reason to leave
                    if (failures := failures + 1) == _QUEUE_ERRORS:
                        raise
                    log.warning("%s", error.message)
                time.sleep(min(30, 0.5 + (time.monotonic() - started) / 50 + failures))
    except BaseException:
        log.warning(
            "Still in the queue: %s (array %s, publisher %s). These jobs go on, and will publish. "
            "To cancel them: scancel --name=%s",
            _describe_queue(submission),
            submission.array_job,
            submission.publish_job,
            submission.name,
        )
        raise
    return _result(submission)


def _receipts(output: Output) -> set[str]:
    paths = (f"{PARTS}/{name}" for name in output.storage.children(PARTS))
    return {id for path in paths if (id := owner_of(path)) and path == receipt_path(id)}


def _describe_queue(submission: Submission) -> str:
    try:
        return slurm.describe(slurm.queued(submission.name)) or "nothing"
    except WorkerError:
        return "unknown"


def _result(submission: Submission) -> RunResult:
    folder = Path(submission.log_dir)
    for _ in range(5):  # a shared file system can be slow to show another node's file
        if _RESULT in os.listdir(folder):
            stored = msgspec.json.decode((folder / _RESULT).read_bytes())
            if "status" in stored:
                return msgspec.convert(stored, RunResult)
            failure = msgspec.convert(stored, _Failure)
            raise getattr(errors, failure.kind, WorkerError)(failure.message, failure.remedy)
        time.sleep(1)
    raise WorkerError(
        f"The publishing job {submission.publish_job} was cancelled or killed. Its log: {submission.log_of(None)}",
        "Submit again: only what is missing is done.",
    )


@contextmanager
def _job(folder: Path, failure_file: str) -> Iterator[_Frozen]:
    """The start and end of every job. An expected failure is left where the next job finds it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and we may be killed at any moment
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    log_to_stderr()
    frozen: _Frozen = pickle.loads((folder / _PLAN).read_bytes())
    os.chdir(frozen.directory)
    try:
        yield frozen
    except (TokenmillError, OSError) as cause:
        error = from_os_error(cause) if isinstance(cause, OSError) else cause
        log.warning("%s", error)
        (folder / failure_file).write_bytes(
            msgspec.json.encode(_Failure(type(error).__name__, error.message, error.remedy))
        )
        raise SystemExit(error.exit_code) from None


def _reopen(frozen: _Frozen, output: Output) -> Build:
    build = Build(Baseline(output, frozen.tokenizer.subject.config), frozen.tokenizer, frozen.listing)
    build.refuse_other_recipe()
    return build


def _task(folder: Path, index: int) -> None:
    with _job(folder, f"task-{index}.json") as frozen:
        output = Output(frozen.tokenizer.subject.config.output.dir)
        with output.storage.working():
            make_share(_reopen(frozen, output), frozen.shares[index])


def _publisher(submission: Submission) -> None:
    folder = Path(submission.log_dir)
    with _job(folder, _RESULT) as frozen, ExitStack() as stack:
        output = Output(frozen.tokenizer.subject.config.output.dir)
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:  # the submitter, or a run about to be turned away, may still hold it
            try:
                stack.enter_context(output.storage.exclusive())
                break
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)
        stack.enter_context(output.storage.working())
        build = _reopen(frozen, output)
        done = _check_tasks(build, frozen, submission)
        result = refresh(build, made=done)
        log.info("%s: snapshot %s", result.status, result.snapshot)
        (folder / _RESULT).write_bytes(msgspec.json.encode(result))


def _check_tasks(build: Build, frozen: _Frozen, submission: Submission) -> int:
    """Raise for tasks that left units undone, unless those units' files have changed since the plan."""
    try:
        made = build.inventory().made([unit for units in frozen.shares for unit in units])
    except errors.SourceChangedError:
        return 0
    lines = []
    for index, units in enumerate(frozen.shares):
        undone = [u.name for u in units if u not in made and all(present_stamp(s) == s.stamp for s in u.shards)]
        if undone:
            note = Path(submission.log_dir) / f"task-{index}.json"
            cause = (
                msgspec.json.decode(note.read_bytes())["message"]
                if note.exists()
                else "It was cancelled, timed out or killed."
            )
            lines.append(f"Task {index} did not finish {some(undone, 3)}. {cause}\n  Log: {submission.log_of(index)}")
    if lines:
        more = [f"and {plural(len(lines) - 5, 'more task')}"] if len(lines) > 5 else []
        raise WorkerError(
            "\n".join(lines[:5] + more), "Nothing was published. Submit again: only what is missing is done."
        )
    return len(made)
