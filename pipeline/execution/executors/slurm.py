"""Run each phase as a Slurm job array. No process has to stay alive in between, so the command need not wait.

1. The command, on the login node, runs the job until it meets a phase with missing tasks. It pickles the job and that
   phase into a *plan* file. It submits an array, whose elements each run one share of the tasks, and a *follower*,
   which starts when the whole array has ended. Then it raises `Deferred`.
2. The follower loads the plan, and replays the job from the top. The phases that are complete return at once.
3. At the phase of the array, it checks the receipts, since Slurm cannot say whether tasks did their work. If some are
   missing only because an element was preempted or timed out, it submits those again. Otherwise it fails.
4. At the next phase that is worth a wait in the queue, it does as in step 1. It runs smaller phases itself. Many
   sites let no compute node submit jobs. There, the follower runs all that is left itself.
5. The last follower commits, and leaves the result in a file. The command reads that file, if it has waited.

Errors travel in files too: an element leaves its error for the follower, and a follower for the command.
"""

import os
import pickle
import signal
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from pipeline.config import ExecutorConfig
from pipeline.errors import BusyError, ConfigError, TokenmillError, WorkerError, from_os_error, plural, some
from pipeline.execution.executors import queue
from pipeline.execution.executors.local import Local
from pipeline.execution.phase import TRIVIAL_COST, Phase, Task, cut_shares, total_cost
from pipeline.execution.runner import Deferred, Job, Submission, run_job
from pipeline.progress import Progress, log, log_to_stderr
from pipeline.storage.storage import Entry, Storage

R = TypeVar("R")
LOGS = "slurm"
# A follower checks up to this many bytes of finished files itself. That is quicker than waiting for another array.
CHECKED_BY_ONE_JOB = 16 << 30
_RESULT = "result.pickle"
_RESULT_WAIT_SECONDS = 5
_LOCK_WAIT_SECONDS = 600
_MOST_QUEUE_ERRORS = 10
_SHOWN_ELEMENTS = 5


@dataclass(frozen=True)
class _Plan:
    """The content of a plan file: all that an array and its follower need to know."""

    working_directory: str
    options: ExecutorConfig
    workers: int | None
    job: Job[Any]
    phase: Phase[Any]
    # The tasks of each element of the array.
    shares: list[list[Task]]
    # The title of the phase of each array so far. The last is this one's.
    submitted: list[str]
    tasks_run: int


class Slurm(Local):
    """The executor of the command that the user starts. It submits the first phase that has work, however little."""

    def __init__(self, options: ExecutorConfig, workers: int | None) -> None:
        super().__init__(options, workers)
        self._check_submittable()
        # The phases for which earlier processes of this job have submitted arrays.
        self._submitted_titles: list[str] = []
        # What this process has submitted, if anything.
        self._submission: Submission | None = None

    def _check_submittable(self) -> None:
        queue.check_submittable(self.options)

    def run(self, phase: Phase[Any]) -> None:
        if missing := phase.missing():
            raise self._submit(phase, missing, self._new_log_folder())

    def _new_log_folder(self) -> Path:
        """Return the folder for the plans and logs of this job. Its name is also that of all its Slurm jobs."""
        result_folder = self.job.storage.folder
        default = result_folder / LOGS if result_folder else Path(".tokenmill-slurm")
        name = f"tokenmill-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
        return Path(self.options.log_dir or default).absolute() / name

    def _submit(self, phase: Phase[Any], tasks: list[Task], folder: Path) -> Deferred:
        """Submit an array for these tasks, and its follower. Return the exception that ends this run of the job."""
        queue.check_log_folder(folder)
        count = min(self.options.tasks, len(tasks), queue.max_array_size())
        shares = [share for share in cut_shares(tasks, count) if share]
        submitted = [*self._submitted_titles, phase.title]
        plan = _Plan(os.getcwd(), self.options, self.workers, self.job, phase, shares, submitted, self.tasks_run)
        plan_file = folder / f"plan-{len(submitted)}.pickle"
        pickled = pickle.dumps(plan)
        folder.mkdir(parents=True, exist_ok=True)
        plan_file.write_bytes(pickled)

        elements = [partial(_run_element, plan_file, index) for index in range(len(shares))]
        follower = partial(_run_follower, plan_file)
        try:
            self._submission = queue.submit(
                self.job.storage,
                folder,
                self.options,
                self.workers,
                elements,
                follower,
                is_first=not self._submitted_titles,
            )
        except ConfigError:
            plan_file.unlink()
            raise
        log.info(
            "%s: submitted %s as job %s, and job %s to %s; logs are in %s",
            phase.title,
            plural(len(shares), "task"),
            self._submission.array_job,
            self._submission.publish_job,
            "publish" if phase.is_last else "go on",
            folder,
        )
        return Deferred("submitted", submission=self._submission)

    def wait(self, result: R) -> R:
        if self._submission is None or not self.options.wait:
            return result
        _wait_until_ended(self._submission)
        final: R = _read_result(Path(self._submission.log_dir))
        return final


def _wait_until_ended(submission: Submission) -> None:
    """Wait until no job of this name is left in the queue. That includes those that followers submit."""
    started = time.monotonic()
    errors_in_a_row = 0
    jobs_left = submission.tasks + 1
    try:
        with Progress("on Slurm", jobs_left) as progress:
            while jobs_left:
                # The longer it has taken, the less often the controller is asked.
                time.sleep(min(30, 0.5 + (time.monotonic() - started) / 50 + errors_in_a_row))
                try:
                    jobs_now = queue.queued(submission.name).total()
                except TokenmillError as error:  # A busy controller is no reason to give up at once.
                    errors_in_a_row += 1
                    if errors_in_a_row == _MOST_QUEUE_ERRORS:
                        raise
                    log.warning("%s", error.message)
                    continue
                errors_in_a_row = 0
                progress.advance(max(0, jobs_left - jobs_now))
                jobs_left = jobs_now
    except BaseException:  # Above all, Ctrl-C.
        _warn_of_running_jobs(submission)
        raise


def _warn_of_running_jobs(submission: Submission) -> None:
    jobs = "unknown"
    with suppress(WorkerError):
        jobs = queue.describe(queue.queued(submission.name)) or "nothing"
    log.warning(
        "Still in the queue: %s. These jobs go on, and will publish. To cancel them: scancel --name=%s",
        jobs,
        submission.name,
    )


def _read_result(folder: Path) -> Any:
    """Return the result that the last follower has left, or raise the error that it has left."""
    for _ in range(_RESULT_WAIT_SECONDS):
        # A shared file system can be slow to show another node's file. Listing the folder refreshes its cache.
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
    """Return the plans and logs of all jobs but the last `keep`, for `gc`."""
    files_of_job: dict[str, dict[str, Entry]] = {}
    for path, entry in storage.files(LOGS).items():
        name = path.split("/")[1]
        if name.startswith("tokenmill-"):
            files_of_job.setdefault(name, {})[path] = entry
    jobs = sorted(files_of_job.values(), key=lambda files: max(entry.modified for entry in files.values()))
    old: dict[str, Entry] = {}
    for files in jobs[: max(0, len(jobs) - keep)]:
        old |= files
    return old


# All that follows runs on the cluster's nodes.


def _run_element(plan_file: Path, index: int) -> None:
    with _on_node(plan_file, _error_file(plan_file, index)) as plan, plan.job.storage.working():
        Local(plan.options, plan.workers).run_share(plan.phase, plan.shares[index])


@runtime_checkable
class _MonitoredJob(Protocol):
    """A job whose end is reported to a monitoring system. If the command has not waited, only a follower can do so."""

    def monitored(self, run: Callable[[], Any]) -> Any: ...


def _run_follower(plan_file: Path, array: Submission) -> None:
    with _on_node(plan_file, plan_file.with_name(_RESULT)) as plan:
        run = partial(run_job, plan.job.storage, lambda: plan.job, _Follower(plan_file, plan, array))
        if isinstance(plan.job, _MonitoredJob) and not plan.options.wait:
            plan.job.monitored(run)
        else:
            run()
        plan_file.unlink()  # It is large: it holds the tokenizer and the listing of the corpus.


@contextmanager
def _on_node(plan_file: Path, error_file: Path) -> Iterator[_Plan]:
    """Set this process up, and load the plan. An expected error is left in `error_file` for whoever comes next."""
    # Any task may be killed at any moment, so submitit's handling of preemption is switched off.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    log_to_stderr()
    plan: _Plan = pickle.loads(plan_file.read_bytes())
    os.chdir(plan.working_directory)
    try:
        yield plan
    except (TokenmillError, OSError) as cause:
        error = from_os_error(cause) if isinstance(cause, OSError) else cause
        log.warning("%s", error)
        error_file.write_bytes(pickle.dumps(error))
        raise SystemExit(error.exit_code) from None


def _error_file(plan_file: Path, index: int) -> Path:
    return plan_file.with_name(f"{plan_file.stem}-task-{index}.pickle")


class _Follower(Slurm):
    """The executor that continues a job after an array has ended."""

    def __init__(self, plan_file: Path, plan: _Plan, array: Submission) -> None:
        super().__init__(plan.options, plan.workers)
        self._plan_file = plan_file
        self._plan = plan
        self._array = array
        self._submitted_titles = plan.submitted
        self._has_checked_array = False
        self._may_submit = True
        self.tasks_run = plan.tasks_run

    def _check_submittable(self) -> None:
        """A follower needs none of Slurm's commands unless it submits, so it checks for them only then."""

    def lock(self, storage: Storage) -> AbstractContextManager[None]:
        """Wait for the lock, which two other processes may hold for a moment.

        One is the process that submitted this job. The other is a second run, until it finds this job in the queue.
        """
        stack = ExitStack()
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while True:
            try:
                stack.enter_context(storage.exclusive())
                return stack  # type: ignore[return-value]
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def run(self, phase: Phase[Any]) -> None:
        missing = phase.missing()
        if phase.title == self._submitted_titles[-1] and not self._has_checked_array:
            self._has_checked_array = True
            needs_array = self._check_array(phase, missing)
        else:
            # If a phase has had its array and still lacks tasks, an input has changed or a file was damaged. Those
            # few tasks run here, so that a fault which keeps coming back cannot submit arrays for ever.
            needs_array = phase.title not in self._submitted_titles and _is_worth_an_array(phase, missing)
        if needs_array and self._may_submit:
            deferred = self._try_to_submit(phase, missing)
            if deferred:
                raise deferred
        self.run_here(phase, missing)

    def _try_to_submit(self, phase: Phase[Any], tasks: list[Task]) -> Deferred | None:
        """Submit as the command does. Return None if this node cannot, so that the finished work is still published."""
        try:
            queue.check_submittable(self.options)
            return self._submit(phase, tasks, self._plan_file.parent)
        except TokenmillError as error:
            log.warning("This job cannot submit others, so it does the rest of the work itself. %s", error.message)
            self._may_submit = False
            return None

    def _check_array(self, phase: Phase[Any], missing: list[Task]) -> bool:
        """Count the tasks that the array has done, and return whether the rest should be submitted again.

        They should if elements were only cut short, and the array made progress. If an element left an error, or
        nothing at all was done, another array would fare no better, so this raises.

        A task whose input has changed since the plan is not held against the array. The follower runs it itself.
        """
        missing_names = {task.name for task in missing}
        tasks_done = 0
        unfinished: dict[int, list[str]] = {}
        for index, share in enumerate(self._plan.shares):
            for task in share:
                if task.name not in missing_names:
                    tasks_done += 1
                elif not phase.receipts.is_outdated(task):
                    unfinished.setdefault(index, []).append(task.name)
        self.count_tasks(phase, tasks_done)
        has_errors = any(_error_file(self._plan_file, index).exists() for index in unfinished)
        if unfinished and (has_errors or not tasks_done):
            raise self._array_error(unfinished)
        return bool(unfinished)

    def _array_error(self, unfinished: dict[int, list[str]]) -> WorkerError:
        """Describe the elements that did not finish, given the names of their missing tasks."""
        lines = []
        for index, names in list(unfinished.items())[:_SHOWN_ELEMENTS]:
            error_file = _error_file(self._plan_file, index)
            cause = "It was cancelled, timed out or killed."
            if error_file.exists():
                cause = pickle.loads(error_file.read_bytes()).message
            lines.append(f"Task {index} did not finish {some(names, 3)}. {cause}")
            lines.append(f"  Log: {queue.log_of(self._array, index)}")
        if len(unfinished) > _SHOWN_ELEMENTS:
            lines.append(f"and {plural(len(unfinished) - _SHOWN_ELEMENTS, 'more task')}")
        return WorkerError("\n".join(lines), "Nothing was published. Submit again: only what is missing is done.")

    def wait(self, result: R) -> R:
        """Never wait. If this follower has committed, leave the result for the command."""
        if self._submission is None:
            log.info("the job is committed")
            self._plan_file.with_name(_RESULT).write_bytes(pickle.dumps(result))
        return result


def _is_worth_an_array(phase: Phase[Any], tasks: list[Task]) -> bool:
    """Return whether spreading these tasks would gain more time than a wait in the queue is likely to cost."""
    least_cost = CHECKED_BY_ONE_JOB if phase.is_check else TRIVIAL_COST
    return len(tasks) > 1 and total_cost(tasks) > least_cost
