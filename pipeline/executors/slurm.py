"""Submit jobs with submitit, and follow them with squeue.

submitit asks only `sacct` about a job, which needs an accounting database; without one, a
cancelled job never ends for it. `squeue` works everywhere.
"""

import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import ExecutorConfig
from pipeline.errors import BusyError, ConfigError, WorkerError
from pipeline.store.output import Output
from pipeline.store.storage import PRIVATE, write
from pipeline.version import FORMAT_VERSION

_SUBMISSION = f"{PRIVATE}/submission.json"
_DEFAULT_MAX_ARRAY_SIZE = 1001
_DEFAULT_CPUS = 4


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    """`name` is the job name of both the array and the publisher, and is never used again."""

    format_version: int = FORMAT_VERSION
    name: str
    array_job: str
    publish_job: str
    tasks: int
    log_dir: str

    def log_of(self, task: int | None) -> str:
        """The log of a task, or of the publisher. submitit submits a single task as a plain job."""
        job = self.publish_job if task is None else f"{self.array_job}_{task}" if self.tasks > 1 else self.array_job
        return f"{self.log_dir}/{job}_0_log.out"


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except subprocess.SubprocessError as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise WorkerError(f"`{' '.join(command)}` failed: {reason}", "Check that Slurm is up, and run again.") from None


def queued(name: str) -> Counter[str]:
    """How many jobs of this name have not ended, by state."""
    return Counter(_ask("squeue", "--all", "--noheader", "--array", f"--name={name}", "--format=%T").lower().split())


def check_available() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise ConfigError("executor=slurm needs submitit.", "Run `pip install '.[slurm]'` in the checkout.") from None
    if not shutil.which("sbatch"):
        raise ConfigError(
            "executor=slurm needs sbatch, which is not on PATH.", "Run this on a login node of the cluster."
        )


def refuse_if_queued(output: Output) -> None:
    stored = output.storage.read(_SUBMISSION)
    if stored is not None and shutil.which("squeue"):
        name = msgspec.json.decode(stored)["name"]
        if jobs := queued(name):
            raise BusyError(
                f"An earlier submission for {output.root} is still in Slurm's queue: {describe(jobs)}.",
                f"Wait for it, or cancel it: scancel --name={name}",
            )


def describe(jobs: Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in sorted(jobs.items()))


def most_tasks() -> int:
    settings = _ask("scontrol", "show", "config")
    limits = [int(number) for number in re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)]
    return max(1, min(limits, default=_DEFAULT_MAX_ARRAY_SIZE))


def submit(
    output: Output,
    name: str,
    folder: Path,
    options: ExecutorConfig,
    workers: int | None,
    tasks: Sequence[Callable[[], None]],
    publisher: Callable[[Submission], None],
) -> Submission:
    """Submit the tasks as an array, and a job that runs `publisher` when they have all ended."""
    import submitit

    def executor(**settings: Any) -> Any:
        extra = {
            key.lstrip("-"): {"true": True}.get(str(value).lower(), value) for key, value in options.sbatch.items()
        }
        engine = submitit.SlurmExecutor(folder=str(folder).replace("%", "%%"))
        engine.update_parameters(
            job_name=name,
            time=options.time,
            partition=options.partition,
            account=options.account,
            cpus_per_task=options.cpus or workers or _DEFAULT_CPUS,
            mem=options.memory,
            stderr_to_stdout=True,
            use_srun=False,
            signal_delay_s=1,
            additional_parameters=extra,
            **settings,
        )
        return engine

    # Recorded first, so that whatever happens next, no later run piles onto these jobs.
    write(output.storage, _SUBMISSION, msgspec.json.encode({"format_version": FORMAT_VERSION, "name": name}))
    try:
        jobs = executor(array_parallelism=options.concurrency or len(tasks)).submit_array(tasks)
        array = jobs[0].job_id.partition("_")[0]
        draft = Submission(name=name, array_job=array, publish_job="", tasks=len(tasks), log_dir=str(folder))
        # Not afterok: after a failed task that job would wait for ever, and nothing would say what failed.
        last = executor(dependency=f"afterany:{array}").submit(publisher, draft)
    except BaseException as error:
        _ask("scancel", f"--name={name}")
        if isinstance(error, submitit.core.utils.FailedJobError | submitit.core.utils.FailedSubmissionError):
            raise ConfigError(f"Slurm refused the job: {str(error).strip()}", "Check the executor.* keys.") from None
        raise
    return msgspec.structs.replace(draft, publish_job=last.job_id)
