import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

from tests.support import needs, servers, tiny
from tests.support.mill import Mill

# No client may call a metadata or telemetry service, or find a developer's real credentials.
for name in [name for name in os.environ if name.startswith(("AWS_", "SLURM_", "SBATCH_"))]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of many processes compiles the package anew
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if is_hypothesis_test(item.function):
        needs.costly("try many random cases")


@pytest.fixture(scope="session")
def tiny_tokenizer(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def mill(tmp_path, tiny_tokenizer):
    return Mill(tmp_path, tiny_tokenizer)


@pytest.fixture(scope="session")
def new_mill(tmp_path_factory, tiny_tokenizer):
    return lambda tokenizer=tiny_tokenizer: Mill(tmp_path_factory.mktemp("mill"), tokenizer)


@pytest.fixture
def checkout(tmp_path):
    needs.costly("start other programs")
    folder = tmp_path / "checkout"
    folder.mkdir()
    for name in needs.SOURCES:
        (shutil.copytree if (needs.ROOT / name).is_dir() else shutil.copy)(needs.ROOT / name, folder / name)
    return folder


@pytest.fixture
def installed(checkout):
    """Make finds its environments ready, and they are this one."""
    for stamp in (".venv/.installed", ".venv/.dev", ".venvs/oracle/.installed", ".venvs/oracle4/.installed"):
        (checkout / stamp).parent.mkdir(parents=True, exist_ok=True)
        (checkout / stamp).touch()
    (checkout / ".venv/bin").symlink_to(Path(sys.executable).parent)


@pytest.fixture(scope="session")
def s3_port():
    with servers.moto() as port:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        yield port


@pytest.fixture
def s3(s3_port):
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3.mkdir(name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def cluster():
    """A real Slurm with the nodes `a` and `b`, without accounting. Its users belong to the xdist group `slurm`."""
    script = needs.shared("tools/slurm.sh")
    needs.program("slurmctld")
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # munge refuses a path that others cannot enter
    # An array may have three tasks, so that more units than MaxArraySize are cheap to come by.
    small = folder / "slurm.sh"
    text = script.read_text().replace("\nKillWait=", "\nMaxArraySize=3\nKillWait=")
    node = "NodeName={} NodeHostname=$host NodeAddr=127.0.0.1 Port={} CPUs=4 RealMemory=8000 State=UNKNOWN"
    text = re.sub("NodeName=.*", f"{node.format('a', 16818)}\n{node.format('b', 16819)}", text)
    text = re.sub(r"(Slurmd(?:SpoolDir|PidFile|LogFile)=\$dir/\w+)", r"\1-%n", text)
    text = text.replace("in slurmd slurmctld", "in slurmd-a slurmd-b slurmctld")
    small.write_text(text.replace("\nslurmd\n", "\nslurmd -N a\nslurmd -N b\n"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            subprocess.run(["bash", small, "up", folder], check=True)
            yield folder
        finally:
            subprocess.run(["bash", small, "down", folder], check=True)
            shutil.rmtree(folder)
