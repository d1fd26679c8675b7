"""Install each extra by name, with its package at its oldest or newest release, and test it.

    python -m stress.extras {oldest,newest} [--extra EXTRA ...] [-- PYTEST OPTIONS]

It installs this Python's wheel from dist/, which `make wheel` builds.
"""

import argparse
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from .commands import PROJECT, ROOT, StepFailed, copy_tests, last_line, output_of


class Suite(NamedTuple):
    tests: str  # a pattern
    needs: tuple[str, ...] = ()  # beyond the extra and the test group
    options: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()  # beside the oldest release


# The boosters' tests are shared. Old releases' estimators need the scikit-learn of their day, which
# needs the NumPy of its own.
_BOOSTING = Suite(
    "peers/test_boosting*.py", ("xgboost", "lightgbm"), pins=("scikit-learn==1.5.*", "numpy<2.5")
)
_CUDA = Suite("conformance/test_hard_cases.py", options=("--backend=cuda-on-host",))
SUITES = {
    "jax": Suite("peers/test_jax*.py", ("optax",)),
    "xgboost": _BOOSTING,
    "lightgbm": _BOOSTING,
    "dask": Suite("peers/test_dask*.py", ("distributed", "psutil", "pandas", "pyarrow")),
    "torch": Suite(
        "peers/*torch_*",
        ("expecttest", "setuptools", "transformers", "accelerate", "peft", "monai"),
    ),
    "cuda12": _CUDA,
    "cuda13": _CUDA,
}
_VERSION = "import sys, importlib.metadata as m; print(m.version(sys.argv[1]))"


def check(extra: str, release: str, folder: Path, options: list[str]) -> str:
    def run(*command: str | Path) -> str:
        return output_of(*command, cwd=folder, environment=os.environ)

    suite, python = SUITES[extra], folder / "venv/bin/python"
    requirement = PROJECT["project"]["optional-dependencies"][extra][0]
    package, floor = re.split(r"(?:\[.*\])?>=", requirement)
    pins = [f"{package}=={floor}", *suite.pins] if release == "oldest" else []
    [wheel] = ROOT.glob("dist/*-cp{0}{1}-cp{0}{1}-*.whl".format(*sys.version_info))
    copy_tests(ROOT, folder)
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    (folder / "pins.txt").write_text("\n".join(pins))
    install = sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"
    run(*install, "--constraint=pins.txt", f"{wheel}[{extra}]")
    # The tests' own packages must not bring another release of it.
    installed = f"{package}=={last_line(run(python, '-c', _VERSION, package))}"
    run(*install, "--constraint=pins.txt", installed, "--group=test", *suite.needs)
    tests = sorted(folder.glob(f"tests/{suite.tests}"))
    printed = run(python, "-m", "pytest", "-q", "-n=auto", *tests, *suite.options, *options)
    return f"{installed}: {last_line(printed)}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("release", choices=["oldest", "newest"])
    parser.add_argument("--extra", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("pytest_options", nargs="*", help="after --")
    arguments, failed = parser.parse_intermixed_args(), []
    for extra in arguments.extra:
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = check(extra, arguments.release, Path(folder), arguments.pytest_options)
                print(outcome, flush=True)
            except StepFailed as error:
                print(error, flush=True)
                failed.append(extra)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
