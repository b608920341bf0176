import random
from statistics import mean

from benchmarks import waiting

job = waiting.waiting_job("256 exponential waits of 20 ms on average, on threads, in order")

_random = random.Random(0)
_delays = [_random.expovariate(1) for _ in range(job.items)]
_scale = waiting.SECONDS / mean(_delays)
waiting.add_thread_loaders(job, lambda item: _delays[item % job.items] * _scale)
