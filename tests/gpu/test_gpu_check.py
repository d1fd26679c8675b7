"""One failure does not cost a run on a GPU its other results."""

import os
import time

import pytest

from benchmarks import gpu_check
from benchmarks.deadlines import Worker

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


def test_every_stage_reports_although_no_time_is_left(monkeypatch):
    monkeypatch.setattr(gpu_check, "SECONDS_FOR_A_ROW", 0)
    lines = list(gpu_check.report(["timings", "tests"], time.monotonic()))
    headings = [text for text, succeeded in lines if succeeded]
    for heading, words in zip(headings, ["| PyTorch | copy", "Tests", "compile"], strict=True):
        assert words in heading
    assert all("out of time" in text for text, succeeded in lines if not succeeded)
