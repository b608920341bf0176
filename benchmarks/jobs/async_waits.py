import asyncio

from benchmarks import peers, waiting
from benchmarks.job import epochs_of

job = waiting.waiting_job("256 waits of 20 ms in flight, in async functions")


async def wait(item):
    await asyncio.sleep(waiting.SECONDS)
    return item


@job.loader("spdl_nodes", imports=peers.OURS)
def ours(_, workers):
    import spdl_nodes as sn

    return epochs_of(job.items, sn.source(range(peers.ENDLESS)).map(wait, workers=workers))


@job.loader("bare-asyncio", imports=["torch"])
def bare(_, workers):
    """The least that can be done: one coroutine a worker, with no order and no hand-over."""
    loop, results = asyncio.new_event_loop(), []

    async def lane(items):
        for item in items:
            results.append(await wait(item))

    async def epoch():
        items = iter(range(job.items))
        await asyncio.gather(*(lane(items) for _ in range(workers)))

    def epochs():
        results.clear()
        loop.run_until_complete(epoch())
        return results

    return epochs


@job.loader("spdl", imports=peers.SPDL)
def spdl(_, workers):
    pipeline = peers.spdl(lambda source: source.pipe(wait, concurrency=workers), 1)
    return epochs_of(job.items, pipeline)
