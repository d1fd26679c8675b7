"""A run on a GPU is scarce, so one failure must not cost it its other results."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import replace

import pytest
import torch

import cylos
from benchmarks import gpu_check, gpu_contenders, gpu_report, gpu_timing, gpu_tuning
from benchmarks.deadlines import Worker
from benchmarks.gpu_cases import CASES, Data
from cylos._core.calls import front
from cylos.gpu import _backend
from cylos.gpu._grid import Limits

PATIENCE = 120


@pytest.mark.parametrize(
    ("function", "argument", "seconds", "told"),
    [
        (int, "x", PATIENCE, "ValueError: invalid literal"),
        (os._exit, 1, PATIENCE, "crashed"),
        (time.sleep, 10**6, 0.1, "out of time"),
    ],
)
def test_the_next_row_gets_a_new_process_after_a_failure(function, argument, seconds, told):
    with Worker() as worker:
        first = worker.attempt(os.getpid, seconds=PATIENCE)
        assert worker.attempt(os.getpid, seconds=PATIENCE) == first
        text, succeeded = worker.attempt(function, argument, seconds=seconds)
        assert (text[: len(told)], succeeded) == (told, False)
        process, succeeded = worker.attempt(os.getpid, seconds=PATIENCE)
    assert succeeded
    assert process != first[0]


def test_a_dry_run_gives_every_cell_of_the_tables_that_needs_no_other_library(tmp_path):
    path = tmp_path / "results.json"
    subprocess.run([sys.executable, gpu_check.__file__, "--dry-run", "--json", path], check=True)
    results = json.loads(path.read_text())
    assert list(results["cases"]) == gpu_contenders.NAMES
    assert list(results["tuning"]) == list(gpu_tuning.SWEEPS)
    assert list(results["tests"]) == list(gpu_check.TESTS)
    assert "torch " in list(gpu_report.machine(results["machine"]["description"]))[1][1]
    losses, heads, step = (
        list(table(results["cases"]))[1:]
        for table in (gpu_report.losses, gpu_report.heads, gpu_report.step)
    )
    assert sorted(row[0] for row in losses + heads) == sorted(CASES)
    assert all(losses[0][:-1] + heads[0][:4])
    assert [row[0] for row in step if not row[1]] == ["Liger-Kernel", "Cut Cross-Entropy"]


def test_every_stage_reports_although_no_time_is_left(tmp_path):
    arguments = Namespace(dry_run=True, match="", json=tmp_path / "results.json")
    found = [*gpu_check.timings(arguments, 0), *gpu_check.tests(arguments, 0)]
    assert {part for part, _, _ in found} == {"machine", "cases", "tuning", "tests"}
    assert all(result == {"failure": "out of time"} for _, _, result in found)


def test_a_wrong_or_failing_contender_costs_no_other_its_result(cupy, monkeypatch):
    for name in "synchronize", "reset_peak_memory_stats":
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    monkeypatch.setattr(gpu_timing, "release", lambda: None)
    monkeypatch.setattr(gpu_timing, "start", lambda data: None)
    one = torch.ones(3)
    calls = {"CuPy": lambda: [one, -one], "eager": lambda: [one, one], "cylos.torch": lambda: 1 / 0}
    race = gpu_contenders.Race(calls, calls["eager"])
    monkeypatch.setattr(gpu_timing, "race_for", lambda *_: race)
    found = gpu_timing.time_case("any", Data(is_dry=True))
    assert list(gpu_check.failures_in(found)) == [
        "contenders: CuPy: a wrong result",
        "contenders: cylos.torch: ZeroDivisionError: division by zero",
    ]
    assert found["contenders"]["eager"]["ms"] > 0


def test_modules_for_another_python_are_refused(tmp_path):
    (tmp_path / "_runtime.cpython-27-x86_64-linux-gnu.so").touch()
    with pytest.raises(SystemExit, match="no modules for this Python"):
        gpu_check.provide_modules(tmp_path)


@pytest.mark.parametrize("threshold", gpu_tuning.SWEEPS)
def test_every_value_that_is_tried_can_be_launched(cupy, driver, monkeypatch, threshold):
    monkeypatch.setattr(driver, "runs_kernels", False)
    sweep = gpu_tuning.SWEEPS[threshold]
    for case in map(CASES.get, sweep.cases):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Data, "device", "meta")
            tensors = case.tensors(Data(is_dry=False))
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        arrays = [cupy.empty(t.shape, dtype) for t, dtype in zip(tensors, dtypes, strict=True)]
        for value in sweep.values:
            monkeypatch.setattr(_backend, "LIMITS", replace(Limits(), **{threshold: value}))
            front.forget()
            driver.launches.clear()
            getattr(cylos, case.function).value_and_grad(*arrays, check=False, **case.options)
            assert driver.launches
