"""Debian's Python for another architecture, unpacked into a folder and not installed."""

import subprocess
from pathlib import Path


def unpack(architecture: str, packages: list[str], root: Path) -> None:
    """Put the packages, and all that they depend on, under `root`."""
    state = root / "apt"
    for folder in "lists/partial", "archives/partial":
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Debug::NoLocking": True,
    }
    apt = ["apt-get", "-qq", *(f"-o={name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=False)  # other sources than Debian's may fail
    download = ["install", "--download-only", "--no-install-recommends", "--yes", *packages]
    subprocess.run([*apt, *download], check=True)
    for package in state.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
