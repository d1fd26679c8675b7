"""Running the steps of a build or a test run, and reporting those that fail."""

import shlex
import subprocess
import tomllib
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
WHEEL_TESTS = PROJECT["tool"]["cibuildwheel"]
_, *SUITE = shlex.split(WHEEL_TESTS["test-command"])  # Python's arguments


class StepFailed(Exception):
    """The argument is the command, and all that it printed."""


def output_of(*command: str | Path, cwd: Path, environment: Mapping[str, str]) -> str:
    """Return all that the command printed, with its standard output last."""
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if done.returncode:
        printed = f"{done.stdout}\n{done.stderr}".strip() or f"exit status {done.returncode}"
        raise StepFailed(f"$ cd {cwd}; {shlex.join(map(str, command))}\n{printed}")
    return f"{done.stderr}\n{done.stdout}".strip()


def last_line(text: str) -> str:
    return text.rpartition("\n")[2]
