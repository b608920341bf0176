"""Worker threads, each with the identity and the torch generator that its process would have."""

import random
import warnings
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from spdl_nodes.dataloader import collate, thread_locals
from spdl_nodes.dataloader.crew import Lost, Mailbox, Seeds, numpy_seed
from spdl_nodes.dataloader.fetch import Recipe, Reply
from spdl_nodes.dataloader.generators import GLOBAL, Generators, Torch
from spdl_nodes.dataloader.replica import Replica
from spdl_nodes.dataloader.twins import for_one_thread
from spdl_nodes.engine import outbox
from spdl_nodes.engine.buffers import BufferPool
from spdl_nodes.engine.pool import Pool, SerialWorker, Worker
from spdl_nodes.engine.seeded import OwnGenerator


class Threads:
    kind = "thread"
    workers: Sequence[Any] = ()

    def __init__(self, recipe: Recipe, seeds: Seeds, timeout: float | None) -> None:
        thread_locals.install()
        collate.install()
        self._replies = Mailbox()
        self._lanes = [_Lane(recipe, seeds, each, self._replies) for each in range(seeds.workers)]
        self._pools = [
            Pool(f"DataLoader worker {n}", 1, SerialWorker) for n in range(seeds.workers)
        ]
        try:
            self._initialise(recipe.worker_init_fn is not None, timeout)
        except BaseException:
            self.close(0)
            raise

    def _initialise(self, has_function: bool, timeout: float | None) -> None:
        """A `worker_init_fn` often seeds `random` and NumPy, which are the trainer's here."""
        started, threads = Mailbox(), torch.get_num_threads()
        with GLOBAL.only(["random", "numpy"] if has_function else []).borrowed({}):
            for pool, lane in zip(self._pools, self._lanes, strict=True):
                pool.submit(partial(lane.initialise, started))
            if has_function:
                if not all(started.receive(timeout) for _ in self._pools):
                    raise RuntimeError(f"DataLoader timed out after {timeout} seconds")
                torch.set_num_threads(threads)

    def send(self, worker: int, request: Any) -> None:
        request = request.copy() if type(request) is list else request  # A sampler may reuse it.
        self._pools[worker].submit(partial(self._lanes[worker].answer, request))

    def receive(self, timeout: float | None) -> tuple[int, Reply] | None:
        return self._replies.receive(timeout)

    def interrupt(self) -> None:
        for pool in self._pools:
            pool.close()
        self._replies.put(Lost(0, "the DataLoader's workers were stopped"))

    def close(self, timeout: float) -> None:
        self.interrupt()
        deadline = monotonic() + timeout
        stuck = [pool.name for pool in self._pools if not pool.join(deadline)]
        self._lanes.clear()
        self._replies = Mailbox()
        if stuck and timeout:
            warnings.warn(
                f"abandoned {', '.join(stuck)}, still in user code after {timeout} seconds; "
                "that will not block exit",
                RuntimeWarning,
                stacklevel=2,
            )


class _Lane:
    def __init__(self, recipe: Recipe, seeds: Seeds, worker_id: int, replies: Mailbox) -> None:
        self._seeds, self._id, self._replies = seeds, worker_id, replies
        self._generator = torch.Generator().manual_seed(seeds.base + worker_id)
        self._recipe = for_one_thread(recipe)
        self._replica = Replica(self._recipe, Generators({"torch": Torch(self._generator)}))
        self._draws = OwnGenerator(self._generator)

    def initialise(self, started: Mailbox, _: Worker) -> None:
        try:
            thread_locals.enter(self._info(), self._generator)
            outbox.install(BufferPool().empty)
            with self._draws:
                self._replica.initialise(self._id, self._seeds.shared)
        except BaseException as error:
            self._replies.put(Lost(self._id, f"DataLoader worker {self._id} ended with {error!r}"))
        finally:
            started.put((self._id, Reply()))

    def answer(self, request: Any, _: Worker) -> None:
        try:
            with self._draws:
                reply = self._replica.answer(request)
        except BaseException as error:
            self._replies.put(Lost(self._id, f"DataLoader worker {self._id} ended with {error!r}"))
        else:
            self._replies.put((self._id, reply))

    def _info(self) -> Any:
        seed, extras = self._seeds.base + self._id, {}
        if hasattr(torch_worker, "_RNG"):  # Where newer torchvision looks for a thread's generator.
            numpy = np.random.default_rng(numpy_seed(self._seeds, self._id))
            rng = torch_worker._RNG(random.Random(seed), self._generator, numpy)
            extras = {"rng": rng, "worker_method": "thread"}
        return torch_worker.WorkerInfo(
            id=self._id,
            num_workers=self._seeds.workers,
            seed=seed,
            dataset=self._recipe.dataset,
            **extras,  # type: ignore[arg-type]
        )
