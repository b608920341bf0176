"""One measurement of one loader, in the process that it has to itself."""

import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from statistics import mean, median

import psutil

from benchmarks.job import Epochs, Job, Loader

MEMORY_SAMPLES = 4


class WrongWork(Exception):
    """The loader's output is not what the job asks for."""


class Consumer:
    """Takes batches across epoch boundaries as fast as they come, and counts their items."""

    def __init__(self, job: Job, epochs: Epochs) -> None:
        self.items = 0
        self._job = job
        self.waits, self.steps = [], []
        self._batches = self._endless(epochs if job.step is None else lambda: self._train(epochs))

    def _train(self, epochs: Epochs) -> Iterator[object]:
        clock, step = time.perf_counter, self._job.step
        asked = clock()
        for batch in epochs():
            received = clock()
            step()
            self.steps.append(clock() - received)
            self.waits.append(received - asked)
            yield batch
            asked = clock()

    def _endless(self, epochs: Epochs) -> Iterator[object]:
        count, expected = self._job.count, self._job.items
        while True:
            start = self.items
            for batch in epochs():
                self.items += count(batch)
                yield batch
            if self.items - start != expected:
                raise WrongWork(f"an epoch had {self.items - start} items, not {expected}")

    def take_and_check(self) -> None:
        found = self._job.describe(next(self._batches))
        if found != self._job.expected:
            raise WrongWork(f"a batch was {found}, not {self._job.expected}")

    def take_until(self, items: int) -> None:
        for _ in self._batches:
            if self.items >= items:
                return


def process_tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def tree_cpu_seconds() -> float:
    """CPU time of this process and its descendants, including those that have ended."""
    total = time.process_time()  # Finer than the clock ticks that psutil reads.
    own, *descendants = process_tree()
    times = own.cpu_times()
    total += times.children_user + times.children_system
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def tree_memory_bytes() -> int:
    total = 0
    for process in process_tree():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)  # Only Linux has PSS.
    return total


def measure(job: Job, loader: Loader, data: Path, workers: int, seconds: float) -> dict[str, float]:
    """Warm the loader up, time whole epochs for at least `seconds`, then weigh it."""
    for module in loader.imports:
        import_module(module)

    built = time.perf_counter()
    consumer = Consumer(job, loader.build(data, workers))
    consumer.take_and_check()
    first_batch = time.perf_counter()
    while time.perf_counter() - first_batch < seconds / 4:
        consumer.take_and_check()

    # The clock starts and stops at the same place in an epoch, so buffers are equally full at
    # both ends. It starts before the CPU reading, so that the pause gives no head start.
    start, start_items, start_cpu = time.perf_counter(), consumer.items, tree_cpu_seconds()
    epochs, warm_up = 0, len(consumer.steps)
    while epochs == 0 or time.perf_counter() - start < seconds:
        epochs += 1
        consumer.take_until(start_items + epochs * job.items)
    elapsed = time.perf_counter() - start
    cpu, items = tree_cpu_seconds() - start_cpu, consumer.items - start_items
    optional = {}
    if job.ideal is not None:
        optional["percent_of_ideal"] = 100 * items / elapsed / job.ideal
    if job.step is not None:
        optional["next_us"] = median(consumer.waits[warm_up:]) * 1e6
        optional["step_ms"] = mean(consumer.steps[warm_up:]) * 1e3

    # Reading PSS walks every page table, so it waits until the clock has stopped.
    memory = 0
    for _ in range(MEMORY_SAMPLES):
        consumer.take_and_check()
        memory = max(memory, tree_memory_bytes())
    return {
        "items_per_s": items / elapsed,
        "first_batch_s": first_batch - built,
        "cpu_us_per_item": cpu / items * 1e6,
        "memory_mib": memory / 2**20,
        "epochs": epochs,
        **optional,
    }
