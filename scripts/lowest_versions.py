"""Print a pip constraints file that pins each dependency to the oldest version that pyproject.toml allows.

`make test-lowest` installs those versions and runs the commands with them, to show that the lower bounds are true.
"""

import re
import tomllib
from pathlib import Path

_LOWER_BOUND = re.compile(r"(?P<name>[\w.-]+)(?:\[.*\])?>=(?P<version>[\w.]+)")


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in [*project["dependencies"], *extras["s3"], *extras["slurm"]]:
        bound = _LOWER_BOUND.match(requirement)
        if bound is None:
            raise SystemExit(f"{requirement} has no lower bound in pyproject.toml.")
        print(f"{bound['name']}=={bound['version']}")


if __name__ == "__main__":
    main()
