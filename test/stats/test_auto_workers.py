"""`workers="auto"`: its choices on a simulated clock, its limits, and its output."""

import asyncio
import os
import random
import threading
import time
from itertools import islice

import numpy as np
import plain
import pytest
from graphs import eventually, indexed

from spdl_nodes.engine import auto, limits
from spdl_nodes.engine.auto import weigh
from spdl_nodes.engine.climb import Climber, Sample, Sampler


def machine(wait=0.0, cpu=0.0, cores=8, gil=False, server=10**6, trainer=10**9):
    """Return a model: for a count of workers, the items a second, and one item's time and CPU."""

    def model(workers):
        usable = min(workers, 1 if gil else cores) * (1 - 0.04 * np.log2(workers) * gil)
        able = min(min(workers, server) / (wait + cpu), usable / cpu)
        return min(able, trainer), workers / able, cpu, able < trainer

    return model


def simulate(models, seconds, cpus=8, most=1024):
    """Return the time, the count and the rate at each job. `models` take equal turns."""
    noise, sampler, climber = random.Random(0), Sampler(), Climber(cpus, shares_gil=True)
    now, history = 0.0, []
    while now < seconds:
        workers = climber.workers
        rate, latency, cpu, waits = models[int(now / seconds * len(models))](workers)
        items = max(1, int(rate / 100))  # Jobs go in steps of 10 ms.
        gap = items / rate * noise.uniform(0.9, 1.1)
        now += gap
        history.append((now, workers, rate, gap))
        step = Sample(gap, items, items, latency * items, cpu * items, gap * waits, gap * waits)
        sample = sampler.add(step, workers)
        if sample is not None and climber.choose(sample, cpus, most) != workers:
            sampler.restart(climber.workers + 2 * workers)
    return history


def share_of_best(history, model, start, stop=np.inf, most=1024):
    rates, gaps = zip(*((r, gap) for now, _, r, gap in history if start < now < stop), strict=True)
    return np.average(rates, weights=gaps) / max(model(n)[0] for n in range(1, most + 1))


MODELS = {
    "waiting": machine(wait=0.02, cpu=2e-5, gil=True),
    "slow requests": machine(wait=0.2, cpu=1e-4, gil=True),
    "a server's limit": machine(wait=0.02, cpu=2e-5, server=100),
    "native": machine(cpu=0.001),
    "download and decode": machine(wait=0.03, cpu=0.002),
    "python": machine(cpu=0.002, gil=True),
    "python that waits": machine(wait=0.02, cpu=0.002, gil=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_reaches_nine_tenths_of_the_best_count_in_seconds(name):
    assert share_of_best(simulate([MODELS[name]], 30), MODELS[name], start=5) > 0.9


def counts(history, start=0):
    return [workers for now, workers, _, _ in history if now > start]


def test_it_backs_off_under_the_gil():
    assert np.median(counts(simulate([MODELS["python"]], 10, cpus=64), start=5)) == 1


def test_waiting_threads_stop_short_of_filling_the_gil():
    def model(workers):  # 400 threads fill it.
        return min(workers, 400) / 0.02, 0.02, 5e-5, True

    assert 0.7 * 400 < max(counts(simulate([model], 30))) < 400


def test_it_keeps_to_the_ranks_cpus_though_the_machine_has_more():
    assert set(counts(simulate([machine(cpu=0.001, cores=64)], 10, cpus=4))) == {4}
    mixed = machine(wait=0.01, cpu=0.001, cores=64)
    assert 0.85 * 4 < simulate([mixed], 10, cpus=4)[-1][2] * 0.001 < 1.15 * 4


def test_it_stops_growing_once_the_trainer_is_fed_and_at_its_bound():
    assert 40 <= max(counts(simulate([machine(wait=0.02, cpu=1e-5, trainer=2000)], 10))) <= 160
    assert max(counts(simulate([MODELS["waiting"]], 5, most=50))) == 50


def test_it_follows_a_change_of_the_work():
    history = simulate([MODELS["native"], MODELS["download and decode"]], 20)
    assert share_of_best(history, MODELS["download and decode"], start=14) > 0.9


def test_a_sample_spans_whole_steps_of_a_trainer():
    sampler, rates = Sampler(), []
    for job in range(2000):  # Bursts of 50 jobs, once a second.
        gap = 0.001 if job % 50 else 0.951
        if (sample := sampler.add(Sample(gap, 1, 1, 0.001), 2)) is not None:
            rates.append(sample.rate)
    assert len(rates) > 5 and rates[1:] == pytest.approx([50] * len(rates[1:]), rel=0.05)


@pytest.fixture
def restless(monkeypatch):
    """Replace the choice with a cycle of counts, to test all that follows from one."""

    def choose(self, sample, cpus, most):
        chosen.append(min([3, 1, 2][len(chosen) % 3], most))
        return chosen[-1]

    chosen = []
    monkeypatch.setattr(Climber, "choose", choose)
    monkeypatch.setattr(auto, "_STEP_SECONDS", 0.0)
    monkeypatch.setattr(
        Sampler, "add", lambda self, step, _: step if next(turns) % 9 == 8 else None
    )
    turns = iter(range(10**9))
    return chosen


async def draw_later(item, rng):
    await asyncio.sleep(item % 3 / 1000)
    return plain.draw(item, rng)


def draw_slowly(item, rng):
    time.sleep(0.0015)
    return plain.draw(item, rng)


@pytest.mark.parametrize("kind", ["thread", "async", "process", "fields"])
def test_the_output_does_not_change_while_the_count_does(kind, restless):
    def build(**options):
        if kind == "fields":
            samples = indexed(range(120)).map(lambda x: {"x": x}).shuffle().batch(2)
            return samples.fields(x=[], **options).map(lambda batch: batch["x"].tolist())
        items = indexed(range(40 if kind == "process" else 120)).shuffle()
        if kind == "process" and options:
            slowly = lambda item, rng: time.sleep(0.011) or plain.draw(item, rng)  # noqa: E731
            return items.random_map(slowly, backend="process", **options)
        function = draw_later if kind == "async" else draw_slowly
        return items.random_map(function if options else plain.draw, **options)

    with build(workers="auto") as node, build() as fixed:
        for _ in range(20):  # How many choices an epoch has time for depends on the load.
            assert list(node) == list(fixed) and node.state_dict() == fixed.state_dict()
            if {1, 3} <= set(restless):
                break
    assert {1, 3} <= set(restless)


@pytest.mark.parametrize("is_async", [False, True])
def test_the_calls_in_flight_follow_the_count(is_async, monkeypatch):
    def work(_):
        running.append(None), peaks.append(len(running)), time.sleep(0.004), running.pop()

    async def work_later(_):
        running.append(None), peaks.append(len(running)), await asyncio.sleep(0.004), running.pop()

    running, peaks, wanted = [], [], [12]
    monkeypatch.setattr(Climber, "choose", lambda *_: wanted[0])
    monkeypatch.setattr(Sampler, "add", lambda self, step, _: step)
    with indexed(range(10**5)).map(
        work_later if is_async else work, workers="auto", name="w"
    ) as node:
        items = iter(node)
        eventually(lambda: list(islice(items, 100)) and max(peaks[-50:]) == 12)
        wanted[0] = 1
        eventually(lambda: list(islice(items, 20)) and max(peaks[-20:]) == 1)
        assert max(peaks[50:]) == 12 and node.stats()["w"].workers == 1
        assert sum(t.name == "spdl_nodes w" for t in threading.enumerate()) == (not is_async)


def test_large_items_bound_the_count(monkeypatch):
    def choose(self, sample, cpus, most):
        bounds.append(most)
        return most

    bounds = []
    monkeypatch.setattr(limits, "own_free_memory", lambda: 200e6)
    monkeypatch.setattr(limits, "own_cpus", lambda: 2)
    monkeypatch.setattr("spdl_nodes.engine.options.own_cpus", lambda: 2)
    monkeypatch.setattr(auto, "_MEMORY_SECONDS", 1000)
    monkeypatch.setattr(Climber, "choose", choose)
    monkeypatch.setattr(Sampler, "add", lambda self, step, _: step)
    item = {"image": np.empty(10_000_000, np.uint8)}
    with indexed(range(40)).map(lambda _: time.sleep(0.002) or item, workers="auto") as node:
        list(node)
    assert 3 <= max(bounds) <= 6  # Two items a worker, in half of the memory.


def test_items_are_weighed_through_their_containers():
    sample = {"image": np.empty(10**6, np.uint8), "views": [bytes(10**5)] * 10, "label": 1}
    assert weigh([[sample] * 8]) == pytest.approx(16e6, rel=0.01)


VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job",
    "sys/fs/cgroup/pod/cpu.max": "600000 100000",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "max",
    "sys/fs/cgroup/pod/job/memory.max": "1000",
    "sys/fs/cgroup/pod/job/memory.current": "900",
    "sys/fs/cgroup/pod/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
}
VERSION_1 = {  # In a container, whose own cgroup is at the top.
    "proc/self/cgroup": "4:memory:/docker/a\n1:cpu,cpuacct:/docker/a",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "600000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
}


@pytest.mark.parametrize(
    ("files", "affinity", "environment", "cpus", "memory"),
    [
        ({}, 16, {}, 16, 2048),
        ({}, 16, {"LOCAL_WORLD_SIZE": "4"}, 4, 512),
        ({}, 2, {"LOCAL_WORLD_SIZE": "4"}, 1, 512),
        ({}, 16, {"SLURM_NTASKS_PER_NODE": "4"}, 16, 512),
        ({}, 64, {"SLURM_NTASKS_PER_NODE": "4"}, 16, 512),
        (VERSION_2, 16, {}, 6, 400),
        (VERSION_2, 4, {}, 4, 400),
        (VERSION_1, 16, {"LOCAL_WORLD_SIZE": "2"}, 3, 200),
    ],
)
def test_a_ranks_own_cpus_and_memory(
    files, affinity, environment, cpus, memory, tmp_path, monkeypatch
):
    for name, text in {"proc/meminfo": "MemTotal: 9 kB\nMemAvailable: 2 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    for name in limits._RANK_COUNTS:
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (limits.own_cpus(), limits.own_free_memory()) == (cpus, memory)
