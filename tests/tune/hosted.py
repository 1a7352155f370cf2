"""Two workers in this process that share a cache, and orders for them."""

import itertools
import time

from hpc_tune.runtime.hosting import Host, Order
from hpc_tune.runtime.loading import as_trainable
from hpc_tune.storage.cache import Cache
from tests.search.simulated import experiment


class Workers:
    def __init__(self, folder, trainable, **changes):
        settings = experiment(**{"search": "random", "space": {}, "steps": 100} | changes)
        self.cache = Cache([folder / "cache"], 2**26)
        self.hosts = [
            Host(as_trainable(trainable, "mine"), settings, self.cache, "cpu", folder / "artifacts")
            for _ in range(2)
        ]
        self._metric, self._ids, self._last = settings.metric, itertools.count(1), None

    def run(self, steps, after=None, config=None, on=0, trial=0):
        """Gives the Result, with the slice's `name`, `end` and `values` added."""
        if self._last not in (None, on):
            self.hosts[self._last].close()  # Tune's session is one to a process
        self._last, number = on, next(self._ids)
        start, source = (after.end, after.name) if after else (0, None)
        order = Order(number, trial, config or {}, start, steps, f"c{number}", source)
        result = self.hosts[on].run(order, lambda *_: True, time.perf_counter())
        result.name, result.end = order.checkpoint, start + len(result.metrics)
        result.values = [metrics[self._metric] for metrics in result.metrics]
        return result
