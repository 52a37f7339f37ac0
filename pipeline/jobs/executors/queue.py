"""Talk to Slurm: submit with submitit, and follow with squeue.

submitit asks only `sacct` about a job, which needs an accounting database; without one, a
cancelled job never ends for it. `squeue` works everywhere.
"""

import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from pipeline.config import ExecutorConfig
from pipeline.errors import BusyError, ConfigError, WorkerError
from pipeline.jobs.runner import Submission
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.version import FORMAT_VERSION

_LAST_SUBMISSION = f"{PRIVATE}/submission.json"
_DEFAULT_MAX_ARRAY_SIZE = 1001
_DEFAULT_CPUS = 4
# These would rename our jobs, hide them from squeue, or pass an outer job's identity on to them.
_MISLEADING = re.compile(
    r"SQUEUE_|SCANCEL_|SUBMITIT_|SLURM_(?!CONF|JWT|CLUSTERS)|SBATCH_(JOB_NAME|ARRAY_INX|OUTPUT|ERROR|WAIT$)"
)
_OUR_OPTIONS = ("job-name", "J", "array", "a", "wait", "W")
_DEPENDENCY = ("dependency", "d")


class _LastSubmission(msgspec.Struct):
    name: str
    format_version: int = FORMAT_VERSION


@contextmanager
def _clean_environment(also: Sequence[str] = ()) -> Iterator[None]:
    """submitit gives sbatch our own environment, so that is what must change."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _MISLEADING.match(name) or name in also}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _ask(*command: str) -> str:
    try:
        with _clean_environment():
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except subprocess.SubprocessError as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise WorkerError(f"`{' '.join(command)}` failed: {reason}", "Check that Slurm is up, and run again.") from None


def queued(name: str) -> Counter[str]:
    """How many jobs of this name have not ended, by state."""
    return Counter(_ask("squeue", "--all", "--noheader", "--array", f"--name={name}", "--format=%T").lower().split())


def describe(jobs: Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in sorted(jobs.items()))


def refuse_if_queued(storage: Storage) -> None:
    last = decode_or_none(storage.read(_LAST_SUBMISSION), _LastSubmission)
    if last and shutil.which("squeue") and (jobs := queued(last.name)):
        raise BusyError(
            f"An earlier submission for {storage.root} is still in Slurm's queue: {describe(jobs)}.",
            f"Wait for it, or cancel it: scancel --name={last.name}",
        )


def check_submittable(options: ExecutorConfig) -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise ConfigError("executor=slurm needs submitit.", "Run `pip install '.[slurm]'` in the checkout.") from None
    if not shutil.which("sbatch"):
        raise ConfigError(
            "executor=slurm needs sbatch, which is not on PATH.", "Run this on a login node of the cluster."
        )
    if taken := [key for key in _extra(options) if key in _OUR_OPTIONS]:
        raise ConfigError(f"executor.sbatch.{taken[0]} is set by tokenmill, which follows its jobs by it.", "Drop it.")
    if _extra(options).keys() & {"clusters", "cluster", "M"} or "SBATCH_CLUSTERS" in os.environ:
        raise ConfigError(
            "executor.sbatch.clusters or SBATCH_CLUSTERS would send the jobs where squeue does not look for them.",
            "Set the variable SLURM_CLUSTERS in its place, which all of Slurm's commands obey.",
        )
    given = (
        options.time,
        options.partition,
        options.account,
        options.memory,
        *options.sbatch,
        *options.sbatch.values(),
    )
    if any("\n" in str(value) for value in given):
        raise ConfigError("An executor.* key holds a line break, which would end its #SBATCH line.", "Remove it.")


def check_log_folder(folder: Path) -> None:
    """sbatch and submitit each expand these in a path, and not in the same way."""
    if found := re.search(r"[%\\\n]", str(folder)):
        raise ConfigError(
            f"Slurm cannot write its logs to {folder}, because the path holds {found[0]!r}.",
            "Set executor.log_dir to a shared folder without that character. Nothing was queued.",
        )


def most_tasks() -> int:
    settings = _ask("scontrol", "show", "config")
    limits = [int(number) for number in re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)]
    return max(1, min(limits, default=_DEFAULT_MAX_ARRAY_SIZE))


def log_of(submission: Submission, task: int) -> str:
    """submitit submits a single task as a plain job."""
    job = f"{submission.array_job}_{task}" if submission.tasks > 1 else submission.array_job
    return f"{submission.log_dir}/{job}_0_log.out"


def _extra(options: ExecutorConfig) -> dict[str, object]:
    return {
        key.lstrip("-").replace("_", "-"): {"true": True}.get(str(value).lower(), value)
        for key, value in options.sbatch.items()
    }


def submit(
    storage: Storage,
    folder: Path,
    options: ExecutorConfig,
    workers: int | None,
    tasks: Sequence[Callable[[], None]],
    follower: Callable[[Submission], None],
    *,
    is_first: bool,
) -> Submission:
    """Submit the tasks as an array, and a job that runs `follower` when they have all ended."""
    import submitit

    name = folder.name
    own = {key: value for key, value in _extra(options).items() if key not in _DEPENDENCY}

    def executor(extra: dict[str, object], **settings: Any) -> Any:
        engine = submitit.SlurmExecutor(folder=folder)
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
    write(storage, _LAST_SUBMISSION, msgspec.json.encode(_LastSubmission(name)))
    # sbatch lets a variable outrank the script, and the script has what the user's keys ask for.
    keys = {
        "TIMELIMIT": options.time,
        "PARTITION": options.partition,
        "ACCOUNT": options.account,
        "MEM_PER_NODE": options.memory,
    }
    try:
        with _clean_environment([f"SBATCH_{variable}" for variable, value in keys.items() if value]):
            at_once = options.concurrency or len(tasks)
            jobs = executor(_extra(options) if is_first else own, array_parallelism=at_once).submit_array(tasks)
            array = jobs[0].job_id.partition("_")[0]
            draft = Submission(name=name, array_job=array, publish_job="", tasks=len(tasks), log_dir=str(folder))
            # Not afterok: after a failed task that job would wait for ever, and nothing would say what failed.
            last = executor(own, dependency=f"afterany:{array}").submit(follower, draft)
    except BaseException as error:
        if is_first:  # a later submission is made by a job of this name
            _ask("scancel", f"--name={name}")
        if isinstance(error, submitit.core.utils.FailedJobError | submitit.core.utils.FailedSubmissionError):
            raise ConfigError(f"Slurm refused the job: {str(error).strip()}", "Check the executor.* keys.") from None
        raise
    return msgspec.structs.replace(draft, publish_job=last.job_id)
