"""Each library's way to map a function over 0, 1, 2, ... for ever, in order."""

from itertools import count

DATALOADER = ("torch",)
TORCHDATA = ("torch", "torchdata.nodes")
GRAIN = ("torch", "grain")
SPDL = ("torch", "spdl.pipeline")
OURS = ("torch", "spdl_nodes.nodes.source")
ENDLESS = 2**40


class Mapped:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        return self.function(index)


def unchanged(batch):
    return batch


def dataloader(function, workers, batch_size=None):
    from torch.utils.data import DataLoader

    return DataLoader(Mapped(function), batch_size, num_workers=workers, collate_fn=unchanged)


def torchdata(function, workers, **options):
    import torchdata.nodes as tn

    # No snapshots, and no limit to the items in flight.
    source = tn.IterableWrapper(count())
    options = {"snapshot_frequency": 0, "max_concurrent": None, **options}
    return tn.ParallelMapper(source, function, workers, method="thread", **options)


def grain_items():
    import grain

    return grain.MapDataset.range(ENDLESS)


def grain_threads(dataset, workers):
    import grain

    return dataset.to_iter_dataset(grain.ReadOptions(workers, max(32, workers)))


def spdl(add_stages, threads, items=None):
    from spdl.pipeline import PipelineBuilder

    async def source():  # SPDL would make a trip to its thread pool for each item of an iterator.
        for item in items or count():
            yield item

    pipeline = add_stages(PipelineBuilder().add_source(source())).add_sink(1024)
    pipeline = pipeline.build(num_threads=threads)
    pipeline.start()
    return pipeline
