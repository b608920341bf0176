"""Click logs like Criteo's, from Parquet through shuffling and preprocessing to tensors.

The peers hash an id by one multiplication, which is less work than our XXH64.
"""

import math
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from benchmarks.job import Job

FILES, GROUPS, GROUP_ROWS, BATCH = 4, 4, 65_536, 8192
COUNTS = [f"count_{number}" for number in range(13)]
IDS = [f"id_{number}" for number in range(26)]
BUCKETS, HISTORY, MULTIPLIER = 1_000_003, 8, 0x9E3779B97F4A7C15
PEERS = ("torch", "pyarrow.parquet", "pyarrow.compute")


def write_clicks(folder, files=FILES):
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, rows = np.random.default_rng(0), GROUPS * GROUP_ROWS

    def with_nulls(values):
        return pa.array(values, mask=rng.random(rows) < 0.1)

    def ids(count, kinds):  # A few are common, and most are rare.
        return (kinds ** rng.random(count)).astype(np.int64) * 2654435761

    for file in range(files):
        offsets = np.cumsum([0, *rng.integers(0, 13, rows)], dtype=np.int32)
        columns = {
            "label": (rng.random(rows) < 0.25).astype(np.int8),
            **{name: with_nulls(rng.geometric(0.02, rows).astype(np.int32) - 3) for name in COUNTS},
            **{name: with_nulls(ids(rows, 10 ** (1 + at % 6))) for at, name in enumerate(IDS)},
            "history": pa.ListArray.from_arrays(offsets, ids(offsets[-1], 10**5)),
        }
        pq.write_table(pa.table(columns), folder / f"{file}.parquet", row_group_size=GROUP_ROWS)


def describe(batch):
    tensors = [batch["label"], batch["dense"], batch["ids"], batch["history"]["offsets"]]
    return ", ".join(f"{tensor.dtype} {list(tensor.shape)}" for tensor in tensors)


job = Job(
    title=f"Parquet -> shuffle -> preprocess 41 columns -> batches of {BATCH} rows",
    items=FILES * GROUPS * GROUP_ROWS,
    describe=describe,
    expected=(
        f"torch.float32 [{BATCH}], torch.float32 [{BATCH}, 13], torch.int64 [{BATCH}, 26], "
        f"torch.int64 [{BATCH + 1}]"
    ),
    count=lambda batch: len(batch["label"]),
    make_data=write_clicks,
)


@job.loader("spdl_nodes", imports=("torch", "spdl_nodes.tables"))
def ours(folder, workers):
    import torch

    import spdl_nodes as sn
    from spdl_nodes import tables as T

    steps = T.Compose(
        T.FillNull(COUNTS + IDS, 0),
        T.Log(COUNTS, offset=3),
        T.FirstN("history", HISTORY),
        T.Hash([*IDS, "history"], BUCKETS),
        T.ToTensors(
            label=T.Dense("label", torch.float32), dense=COUNTS, ids=IDS, history="history"
        ),
    )
    return sn.read_parquet(folder, batch_size=BATCH).shuffle().map(steps, workers=workers).__iter__


def shuffled_groups(folder):
    groups = [(path, group) for path in folder.glob("*.parquet") for group in range(GROUPS)]
    return random.sample(groups, len(groups))


def read_shuffled(place):
    import numpy as np
    import pyarrow.parquet as pq

    table = pq.ParquetFile(place[0]).read_row_group(place[1])
    return table.take(np.random.default_rng().permutation(len(table)))


def to_tensors(batch):
    import numpy as np
    import pyarrow.compute as pc
    import torch

    def hashed(array):
        return (array.to_numpy().view(np.uint64) * np.uint64(MULTIPLIER) >> 32).view(np.int64)

    def remainder(values):  # NumPy vectorises a division by a constant, but not `%`.
        return torch.from_numpy(values - values // BUCKETS * BUCKETS)

    counts = np.stack([batch[name].fill_null(0).to_numpy() for name in COUNTS], 1, dtype=np.float32)
    ids = np.stack([hashed(batch[name].fill_null(0)) for name in IDS], 1)
    history = pc.list_slice(batch["history"], 0, HISTORY)
    return {
        "label": torch.from_numpy(batch["label"].to_numpy().astype(np.float32)),
        "dense": torch.from_numpy(np.log(counts + 3)),
        "ids": remainder(ids),
        "history": {
            "values": remainder(hashed(history.flatten())),
            "offsets": torch.from_numpy(history.offsets.to_numpy().astype(np.int64)),
        },
    }


def batches_of(place):
    return [to_tensors(batch) for batch in read_shuffled(place).to_batches(BATCH)]


@job.loader("pyarrow", imports=PEERS)
def bare_loop(folder, workers):
    """It shuffles within one row group, which pyarrow's own threads decode."""
    return lambda: (batch for place in shuffled_groups(folder) for batch in batches_of(place))


@job.loader("pyarrow-threads", imports=PEERS)
def threaded_loop(folder, workers):
    """The same, with several row groups under way."""
    pool = ThreadPoolExecutor(workers)

    def epoch():
        pending = deque()
        for place in shuffled_groups(folder):
            pending.append(pool.submit(batches_of, place))
            if len(pending) > workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()

    return epoch


def hashed_id(number):
    return ((number or 0) * MULTIPLIER % 2**64 >> 32) % BUCKETS


def rows_of(folder, worker, workers):
    groups = sorted(shuffled_groups(folder))[worker::workers]
    for place in random.sample(groups, len(groups)):
        for batch in read_shuffled(place).to_batches(1024):
            for row in batch.to_pylist():
                dense = [math.log((row[name] or 0) + 3) for name in COUNTS]
                ids = [hashed_id(row[name]) for name in IDS]
                yield row["label"], dense, ids, list(map(hashed_id, row["history"][:HISTORY]))


def collate_rows(rows):
    """Much faster than `default_collate` of a tensor for each row."""
    import numpy as np
    import torch

    labels, dense, ids, histories = zip(*rows, strict=True)
    return {
        "label": torch.from_numpy(np.array(labels, np.float32)),
        "dense": torch.from_numpy(np.array(dense, np.float32)),
        "ids": torch.from_numpy(np.array(ids)),
        "history": {
            "values": torch.from_numpy(np.array([item for each in histories for item in each])),
            "offsets": torch.from_numpy(np.cumsum([0, *map(len, histories)])),
        },
    }


@job.loader("DataLoader-rows", imports=PEERS)
def data_loader(folder, workers):
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Rows(IterableDataset):
        def __iter__(self):
            return rows_of(folder, get_worker_info().id, workers)

    loader = DataLoader(
        Rows(),
        BATCH,
        num_workers=workers,
        collate_fn=collate_rows,
        persistent_workers=True,
        multiprocessing_context="fork",
    )
    return loader.__iter__
