"""Make each phase in a Slurm job array. A job that follows the array submits the next phase, or commits."""

import os
import pickle
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pipeline.config import ExecutorConfig
from pipeline.errors import BusyError, TokenmillError, WorkerError, from_os_error, plural, some
from pipeline.jobs.executors import queue
from pipeline.jobs.executors.local import Local
from pipeline.jobs.runner import Deferred, Job, Phase, Submission, Task, cut_shares, run_job
from pipeline.progress import Progress, log, log_to_stderr
from pipeline.storage.storage import Entry, Storage

R = TypeVar("R")
LOGS = "slurm"
# So many bytes of a result are read sooner than another array would start.
CHECKED_BY_ONE_JOB = 16 << 30
_RESULT = "result.pickle"
_LOCK_WAIT_SECONDS = 600
_QUEUE_ERRORS = 10
_SHOWN_TASKS = 5


@dataclass(frozen=True)
class _Plan:
    """What an array and the job after it are given. `submitted` has the titles of the phases so far."""

    directory: str
    options: ExecutorConfig
    workers: int | None
    job: Job[Any]
    phase: Phase[Any]
    shares: list[list[Task]]
    submitted: list[str]
    made: int


class Slurm(Local):
    def __init__(self, options: ExecutorConfig, workers: int | None) -> None:
        super().__init__(options, workers)
        queue.check_submittable(options)
        self._name = f"tokenmill-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
        self._submitted: list[str] = []
        self._submission: Submission | None = None

    def _folder(self, storage: Storage) -> Path:
        default = storage.folder / LOGS if storage.folder else Path(".tokenmill-slurm")
        return Path(self.options.log_dir or default).absolute() / self._name

    def make(self, job: Job[Any], phase: Phase[Any]) -> Deferred | None:
        missing = phase.missing(phase.tasks())
        return self._submit(job, phase, missing, self._folder(job.storage)) if missing else None

    def _submit(self, job: Job[Any], phase: Phase[Any], missing: list[Task], folder: Path) -> Deferred:
        queue.check_log_folder(folder)
        count = min(self.options.tasks, len(missing), queue.most_tasks())
        shares = list(filter(None, cut_shares(missing, count)))
        submitted = [*self._submitted, phase.title]
        plan = _Plan(os.getcwd(), self.options, self.workers, job, phase, shares, submitted, self.made)
        frozen = pickle.dumps(plan)
        file = folder / f"plan-{len(submitted)}.pickle"
        folder.mkdir(parents=True, exist_ok=True)
        file.write_bytes(frozen)
        tasks = [partial(_task, file, index) for index in range(len(shares))]
        follower = partial(_follow, file)
        self._submission = jobs = queue.submit(
            job.storage, folder, self.options, self.workers, tasks, follower, is_first=not self._submitted
        )
        log.info(
            "%s: submitted %s as job %s, and job %s to %s; logs are in %s",
            *(phase.title, plural(len(shares), "task"), jobs.array_job, jobs.publish_job),
            *("publish" if phase.is_last else "go on", folder),
        )
        return Deferred("submitted", 0, 0, jobs)

    def wait(self, result: R) -> R:
        if self._submission is None or not self.options.wait:
            return result
        _wait_for(self._submission)
        folder = Path(self._submission.log_dir)
        for _ in range(5):  # a shared file system can be slow to show another node's file
            if _RESULT in os.listdir(folder):
                result = pickle.loads((folder / _RESULT).read_bytes())
                if isinstance(result, TokenmillError):
                    raise result
                return result
            time.sleep(1)
        raise WorkerError(
            f"The publishing job was cancelled or killed. The logs are in {folder}",
            "Submit again: only what is missing is done.",
        )


def old_logs(storage: Storage, keep: int) -> dict[str, Entry]:
    """The files of all but the last submissions."""
    files = {path: entry for path, entry in storage.files(LOGS).items() if path.startswith(f"{LOGS}/tokenmill-")}
    written = {
        path.split("/")[1]: entry.modified for path, entry in sorted(files.items(), key=lambda item: item[1].modified)
    }
    old = sorted(written, key=written.__getitem__)[: max(0, len(written) - keep)]
    return {path: entry for path, entry in files.items() if path.split("/")[1] in old}


def _wait_for(submission: Submission) -> None:
    started = time.monotonic()
    failures = 0
    left = submission.tasks + 1
    try:
        with Progress("on Slurm", left) as progress:
            while left:
                time.sleep(min(30, 0.5 + (time.monotonic() - started) / 50 + failures))
                try:
                    before = left
                    left = queue.queued(submission.name).total()
                    failures = 0
                    progress.advance(max(0, before - left))
                except TokenmillError as error:  # a busy controller is no reason to leave
                    if (failures := failures + 1) == _QUEUE_ERRORS:
                        raise
                    log.warning("%s", error.message)
    except BaseException:
        jobs = "unknown"
        with suppress(WorkerError):
            jobs = queue.describe(queue.queued(submission.name)) or "nothing"
        log.warning(
            "Still in the queue: %s. These jobs go on, and will publish. To cancel them: scancel --name=%s",
            *(jobs, submission.name),
        )
        raise


@contextmanager
def _on_node(file: Path, failure: Path) -> Iterator[_Plan]:
    """The start and end of every job. An expected failure is left where the next job finds it."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # submitit ignores it, and we may be killed at any moment
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    log_to_stderr()
    plan: _Plan = pickle.loads(file.read_bytes())
    os.chdir(plan.directory)
    try:
        yield plan
    except (TokenmillError, OSError) as cause:
        error = from_os_error(cause) if isinstance(cause, OSError) else cause
        log.warning("%s", error)
        failure.write_bytes(pickle.dumps(error))
        raise SystemExit(error.exit_code) from None


def _failure_of(file: Path, task: int) -> Path:
    return file.with_name(f"{file.stem}-task-{task}.pickle")


def _task(file: Path, index: int) -> None:
    with _on_node(file, _failure_of(file, index)) as plan, plan.job.storage.working():
        Local(plan.options, plan.workers).make_share(plan.phase, plan.shares[index])


def _follow(file: Path, submission: Submission) -> None:
    with _on_node(file, file.with_name(_RESULT)) as plan:
        run_job(plan.job.storage, lambda: plan.job, _Follower(file, plan, submission))
        file.unlink()  # it holds the tokenizer and the listing


class _Follower(Slurm):
    """Goes on with a job after an array has ended. Slurm does not say whether its tasks did their work."""

    def __init__(self, file: Path, plan: _Plan, after: Submission) -> None:
        super().__init__(plan.options, plan.workers)
        self._file = file
        self._plan = plan
        self._after = after
        self._submitted = plan.submitted
        self.made = plan.made
        self._is_checked = False

    def hold(self, storage: Storage) -> AbstractContextManager[None]:
        stack = ExitStack()
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:  # the submitter, or a run about to be turned away, may still hold it
            try:
                stack.enter_context(storage.exclusive())
                return stack  # type: ignore[return-value]
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def make(self, job: Job[Any], phase: Phase[Any]) -> Deferred | None:
        missing = phase.missing(phase.tasks())
        if phase.title == self._submitted[-1] and not self._is_checked:
            self._is_checked = True
            if self._is_cut_short(phase, {task.name for task in missing}):
                return self._submit(job, phase, missing, self._file.parent)
        is_worth_an_array = phase.is_counted or sum(task.cost for task in missing) > CHECKED_BY_ONE_JOB
        if phase.title not in self._submitted and len(missing) > 1 and is_worth_an_array:
            return self._submit(job, phase, missing, self._file.parent)
        self.make_here(phase, missing)
        return None

    def _is_cut_short(self, phase: Phase[Any], missing: set[str]) -> bool:
        """Whether a task ran out of time, or was killed, while the array made progress. Any other failure raises."""
        lines = []
        has_progressed = has_failed = False
        for index, share in enumerate(self._plan.shares):
            done = sum(task.name not in missing for task in share)
            self.made += phase.is_counted * done
            has_progressed |= done > 0
            if undone := [task.name for task in share if task.name in missing and not phase.is_outdated(task)]:
                note = _failure_of(self._file, index)
                has_failed |= note.exists()
                cause = (
                    pickle.loads(note.read_bytes()).message
                    if note.exists()
                    else "It was cancelled, timed out or killed."
                )
                lines.append(
                    f"Task {index} did not finish {some(undone, 3)}. {cause}\n  Log: {queue.log_of(self._after, index)}"
                )
        if lines and (has_failed or not has_progressed):
            more = [f"and {plural(len(lines) - _SHOWN_TASKS, 'more task')}"] if len(lines) > _SHOWN_TASKS else []
            raise WorkerError(
                "\n".join(lines[:_SHOWN_TASKS] + more),
                "Nothing was published. Submit again: only what is missing is done.",
            )
        return bool(lines)

    def wait(self, result: R) -> R:
        if self._submission is None:
            log.info("the job is committed")
            self._file.with_name(_RESULT).write_bytes(pickle.dumps(result))
        return result
