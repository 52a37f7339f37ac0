"""Talk to Slurm: submit jobs with the submitit library, and follow them with `squeue`.

submitit can follow jobs too, but it asks only `sacct`, which needs an accounting database. Without one, it never learns
that a cancelled job has ended. `squeue` works on every cluster.

A submission is a job array, whose members are its *elements*, and one more job, the *follower*, which starts when they
have all ended. `slurm.py` says what each of them runs.

All Slurm jobs of one tokenmill job share a unique name, by which they are found and cancelled. The result's folder
records the last such name, so that a second run is turned away while the first is still in the queue.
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
from pipeline.execution.runner import Submission
from pipeline.storage.sealed import decode_or_none
from pipeline.storage.storage import PRIVATE, Storage, write
from pipeline.version import FORMAT_VERSION

_LAST_SUBMISSION = f"{PRIVATE}/submission.json"
_DEFAULT_MAX_ARRAY_SIZE = 1001
_DEFAULT_CPUS = 4
# submitit refuses to start without srun, although our jobs do not use it.
_PROGRAMS = ("sbatch", "srun", "scontrol", "squeue", "scancel")
# These environment variables would rename our jobs, hide them from squeue, or give them an outer job's identity.
_MISLEADING_VARIABLES = re.compile(
    r"SQUEUE_|SCANCEL_|SUBMITIT_|SLURM_(?!CONF|JWT|CLUSTERS)|SBATCH_(JOB_NAME|ARRAY_INX|OUTPUT|ERROR|WAIT$)"
)
# Options of sbatch, in their long and short forms.
_RESERVED_OPTIONS = ("job-name", "J", "array", "a", "wait", "W")
_DEPENDENCY_OPTIONS = ("dependency", "d")
_CLUSTER_OPTIONS = ("clusters", "cluster", "M")


class _LastSubmission(msgspec.Struct):
    name: str
    format_version: int = FORMAT_VERSION


def submit(
    storage: Storage,
    folder: Path,
    options: ExecutorConfig,
    workers: int | None,
    elements: Sequence[Callable[[], None]],
    follower: Callable[[Submission], None],
    *,
    is_first: bool,
) -> Submission:
    """Submit an array that runs the `elements`, and a job that runs `follower` when they have all ended.

    The jobs are named after their log `folder`. `is_first` is true for the user's command, and false for a follower,
    which runs under that same name.
    """
    import submitit

    name = folder.name
    # The name is recorded first, so that whatever happens next, no later run piles onto these jobs.
    write(storage, _LAST_SUBMISSION, msgspec.json.encode(_LastSubmission(name)))
    # A dependency that the user gives holds back only the first array. Later on, Slurm may have forgotten that job.
    all_options = _sbatch_options(options)
    later_options = {key: value for key, value in all_options.items() if key not in _DEPENDENCY_OPTIONS}
    array_id = None
    try:
        with _clean_environment(also_hide=_overridden_variables(options)):
            array_submitter = _submitter(folder, options, workers, all_options if is_first else later_options)
            array_submitter.update_parameters(array_parallelism=options.concurrency or len(elements))
            array_id = array_submitter.submit_array(elements)[0].job_id.partition("_")[0]
            array = Submission(name=name, array_job=array_id, publish_job="", tasks=len(elements), log_dir=str(folder))

            follower_submitter = _submitter(folder, options, workers, later_options)
            # With `afterok`, one failed element would leave the follower waiting for ever, and nobody would say why.
            follower_submitter.update_parameters(dependency=f"afterany:{array_id}")
            follower_id = follower_submitter.submit(follower, array).job_id
    except BaseException as error:
        # Leave no array without a follower. If the caller is itself a follower, to cancel by name would kill it too.
        if is_first:
            _run_command("scancel", f"--name={name}")
        elif array_id:
            _run_command("scancel", array_id)
        if isinstance(error, submitit.core.utils.FailedJobError | submitit.core.utils.FailedSubmissionError):
            raise ConfigError(f"Slurm refused the job: {str(error).strip()}", "Check the executor.* keys.") from None
        raise
    return msgspec.structs.replace(array, publish_job=follower_id)


def _submitter(folder: Path, options: ExecutorConfig, workers: int | None, sbatch_options: dict[str, object]) -> Any:
    import submitit

    submitter = submitit.SlurmExecutor(folder=folder)
    submitter.update_parameters(
        job_name=folder.name,
        time=options.time,
        partition=options.partition,
        account=options.account,
        cpus_per_task=options.cpus or workers or _DEFAULT_CPUS,
        mem=options.memory,
        stderr_to_stdout=True,
        use_srun=False,
        signal_delay_s=1,  # submitit has a signal sent this long before the time limit. Our jobs ignore it.
        wckey=None,  # submitit's default is its own name, which sites that enforce workload keys refuse.
        additional_parameters=sbatch_options,
    )
    return submitter


def _sbatch_options(options: ExecutorConfig) -> dict[str, object]:
    """Return the user's `executor.sbatch.*` keys as sbatch spells them. submitit writes `True` as a bare flag."""
    spelled: dict[str, object] = {}
    for key, value in options.sbatch.items():
        spelled[key.lstrip("-").replace("_", "-")] = True if str(value).lower() == "true" else value
    return spelled


def _overridden_variables(options: ExecutorConfig) -> list[str]:
    """Return the environment variables that sbatch would prefer to the keys that the user has set."""
    values = {
        "SBATCH_TIMELIMIT": options.time,
        "SBATCH_PARTITION": options.partition,
        "SBATCH_ACCOUNT": options.account,
        "SBATCH_MEM_PER_NODE": options.memory,
    }
    return [variable for variable, value in values.items() if value]


def queued(name: str) -> Counter[str]:
    """Count the jobs of this name that have not ended, by their state."""
    states = _run_command("squeue", "--all", "--noheader", "--array", f"--name={name}", "--format=%T")
    return Counter(states.lower().split())


def describe(jobs: Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in sorted(jobs.items()))


def refuse_if_queued(storage: Storage) -> None:
    """Raise `BusyError` if jobs that will write to this folder are still in the queue."""
    last = decode_or_none(storage.read(_LAST_SUBMISSION), _LastSubmission)
    if last is None or not shutil.which("squeue"):
        return
    if jobs := queued(last.name):
        raise BusyError(
            f"An earlier submission for {storage.root} is still in Slurm's queue: {describe(jobs)}.",
            f"Wait for it, or cancel it: scancel --name={last.name}",
        )


def max_array_size() -> int:
    settings = _run_command("scontrol", "show", "config")
    limits = [int(number) for number in re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", settings)]
    return max(1, min(limits, default=_DEFAULT_MAX_ARRAY_SIZE))


def log_of(submission: Submission, index: int) -> str:
    """Return the path of the log of an array's element. submitit submits an array of one as a plain job."""
    job = f"{submission.array_job}_{index}" if submission.tasks > 1 else submission.array_job
    return f"{submission.log_dir}/{job}_0_log.out"


def check_submittable(options: ExecutorConfig) -> None:
    """Refuse, before any work, a machine or keys with which jobs could not be submitted and followed."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise ConfigError("executor=slurm needs submitit.", "Run `pip install '.[slurm]'` in the checkout.") from None
    for program in _PROGRAMS:
        if not shutil.which(program):
            raise ConfigError(
                f"executor=slurm needs {program}, which is not on PATH.", "Run this on a login node of the cluster."
            )
    sbatch_options = _sbatch_options(options)
    for key in sbatch_options:
        if key in _RESERVED_OPTIONS:
            raise ConfigError(f"executor.sbatch.{key} is set by tokenmill, which follows its jobs by it.", "Drop it.")
    if sbatch_options.keys() & _CLUSTER_OPTIONS or "SBATCH_CLUSTERS" in os.environ:
        raise ConfigError(
            "executor.sbatch.clusters or SBATCH_CLUSTERS would send the jobs where squeue does not look for them.",
            "Set the variable SLURM_CLUSTERS in its place, which all of Slurm's commands obey.",
        )
    script_values = [options.time, options.partition, options.account, options.memory]
    script_values += [*options.sbatch.keys(), *options.sbatch.values()]
    if any("\n" in str(value) for value in script_values):
        raise ConfigError("An executor.* key holds a line break, which would end its #SBATCH line.", "Remove it.")


def check_log_folder(folder: Path) -> None:
    """Refuse a path with characters that sbatch and submitit both expand, and not in the same way."""
    if found := re.search(r"[%\\\n]", str(folder)):
        raise ConfigError(
            f"Slurm cannot write its logs to {folder}, because the path holds {found[0]!r}.",
            "Set executor.log_dir to a shared folder without that character. Nothing was queued.",
        )


def _run_command(*command: str) -> str:
    try:
        with _clean_environment():
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except (subprocess.SubprocessError, OSError) as error:
        reason = str(getattr(error, "stderr", None) or error).strip()
        raise WorkerError(f"`{' '.join(command)}` failed: {reason}", "Check that Slurm is up, and run again.") from None


@contextmanager
def _clean_environment(also_hide: Sequence[str] = ()) -> Iterator[None]:
    """Hide misleading variables for a while. submitit gives sbatch this process's environment, and takes no other."""
    names = [name for name in os.environ if _MISLEADING_VARIABLES.match(name) or name in also_hide]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
