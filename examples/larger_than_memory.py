"""Take the cross-entropy of 2 GiB of logits, and its gradient, on two workers of 256 MiB each.

The logits come from one temporary file and the gradient goes to another. Workers may not spill to
disk, and one that outgrows its limit ends the run.
"""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import cylos

ROWS, CLASSES, CHUNK_ROWS = 2**19, 2**10, 2**11
WORKERS, WORKER_BYTES = 2, 2**28
SETTINGS = {
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.scheduler.allowed-failures": 0,
    "distributed.worker.profile.enabled": False,
}


@dataclass
class RowFile:
    """A matrix on disk that Dask reads and writes by whole rows, as it would a Zarr array."""

    path: Path
    shape = ROWS, CLASSES
    ndim = 2
    dtype = np.dtype(np.float32)

    def __post_init__(self) -> None:
        with self.path.open("wb") as file:
            file.truncate(ROWS * CLASSES * self.dtype.itemsize)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        return np.array(np.memmap(self.path, self.dtype, "r", shape=self.shape)[index])

    def __setitem__(self, index: tuple[slice, slice], rows: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            file.seek(index[0].start * CLASSES * self.dtype.itemsize)
            rows.tofile(file)


def run(folder: Path) -> None:
    logits_file, grad_file = RowFile(folder / "logits"), RowFile(folder / "grad")
    rng, chunks = da.random.default_rng(0), (CHUNK_ROWS, CLASSES)
    da.store(rng.random((ROWS, CLASSES), np.float32, chunks=chunks), logits_file, lock=False)
    labels = rng.integers(0, CLASSES, ROWS, chunks=50_000)
    labels = da.where(labels % 8 == 0, -100, labels)

    value, grad = cylos.cross_entropy.value_and_grad(da.from_array(logits_file, chunks), labels)
    value, _ = dask.compute(value, da.store(grad, grad_file, lock=False, compute=False))

    # The in-memory loss can check this, since it reads a mapped file in place.
    logits, grad = (
        np.memmap(f.path, f.dtype, "r", shape=f.shape) for f in (logits_file, grad_file)
    )
    labels, last = labels.compute(), np.s_[-CHUNK_ROWS:]
    count = cylos.cross_entropy.denominator(logits, labels)
    last_grad = cylos.cross_entropy.grad(logits[last], labels[last], denominator=count)
    print(f"input over the workers' memory   {logits.nbytes / (WORKERS * WORKER_BYTES):g}")
    print(f"loss from Dask                   {value:.12f}")
    print(f"loss from the mapped file        {cylos.cross_entropy(logits, labels):.12f}")
    print(f"last chunk's gradient is equal   {np.array_equal(grad[last], last_grad)}")


def main() -> None:
    with (
        TemporaryDirectory() as folder,
        dask.config.set({**SETTINGS, "temporary-directory": folder}),
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_BYTES,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # for the HTTP server that a scheduler always has
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster),
    ):
        run(Path(folder))


if __name__ == "__main__":
    main()
