"""The key with which a run reports to a monitoring system."""

import os
from dataclasses import dataclass

from pipeline.config.key import Section, key
from pipeline.errors import ConfigError


def _check_local_file(name: str, value: str) -> None:
    if "://" in value or not os.path.basename(value) or os.path.isdir(os.path.expanduser(value)):
        raise ConfigError(f"{name}={value} is not a local file.", "Give a path such as metrics/tokenmill.prom.")


@dataclass(kw_only=True)
class MetricsConfig(Section):
    """What a run tells your [monitoring](unattended.md#monitoring)."""

    READ_BY = ("run", "tokenize")

    file: str | None = key(
        None,
        "A local file to which every run writes its exit code, its time and its main figures, in Prometheus's text "
        "format. The file is replaced when the run ends, even if the run fails.",
        check=_check_local_file,
        changes_result=False,
    )
