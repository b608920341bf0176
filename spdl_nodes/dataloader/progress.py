"""An epoch as far as the trainer has received it. It holds no worker, so it can outlive them."""

import logging
from collections import deque

from spdl_nodes.dataloader.crew import Seeds
from spdl_nodes.dataloader.fetch import Reply
from spdl_nodes.dataloader.meter import LoaderMeter
from spdl_nodes.dataloader.order import Order, Task
from spdl_nodes.dataloader.replica import Bookmark
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.failures import Tally
from spdl_nodes.engine.options import Settings
from spdl_nodes.engine.work import Failed
from spdl_nodes.nodes.driver import FAILURES_KEPT

_log = logging.getLogger("spdl_nodes")


class Progress:
    def __init__(
        self, number: int, seeds: Seeds, order: Order | None, policy: Settings, meter: LoaderMeter
    ) -> None:
        """An iterable dataset has no `order`."""
        self.number, self.seeds, self.order, self._meter = number, seeds, order, meter
        self.bookmarks = [Bookmark() for _ in range(seeds.workers or 1)]
        #: The worker whose batch comes next.
        self.turn = 0
        self.delivered = 0
        self.pulled = self.finished = False
        #: `set_epoch` gave it its number.
        self.named = False
        self.failures: deque[Failure] = deque(maxlen=FAILURES_KEPT)
        self.tally: Tally | None = None
        if policy.on_error != "raise":
            self._epoch, self._replaces = Epoch(number), policy.on_error == "replace"
            self.tally = Tally(meter, policy, self._epoch, {}, meter.name, sized=True)

    def settle(self, task: Task, reply: Reply) -> None:
        """Move past a task."""
        self._meter.add(reply)
        if reply.batch or reply.failed:
            self.delivered += 1
        if self.order is not None:
            self.order.finish(task, reply.leftover)
        if reply.snapshot is not None or reply.replays:
            self.bookmarks[task.worker].follow(reply, task.index)
        self.turn = (task.worker + 1) % len(self.bookmarks)

    def judge(self, tally: Tally, reply: Reply) -> None:
        """Count a reply's failures, and give it an error if the policy allows fewer."""
        try:
            for _ in range(reply.samples - len(reply.failures) * self._replaces):
                tally.count_success()
            for index, error in reply.failures:
                tally.count_failure(Failed(error, f"index {describe(index)}"), self.delivered)
        except Exception as error:
            reply.error, reply.batch = error, ()
        finally:
            for failure in self._epoch.take_failures():
                if not self.failures:
                    _log.warning(
                        "the DataLoader tolerated a failure on %s: %r. loader.failures() lists "
                        "later ones.",
                        *(failure.item, failure.error),
                    )
                self.failures.append(failure)

    def finish(self) -> None:
        ended, self.finished = self.finished, True
        if self.tally is not None and self.tally.failed and not ended:
            samples = "1 sample" if self.tally.failed == 1 else f"{self.tally.failed} samples"
            _log.warning("the dataset failed on %s in epoch %d", samples, self.number)
            self.tally.finish()
