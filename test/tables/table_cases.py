"""Small tables for the tests, and ways to look at what a reader gives."""

import json

import pyarrow as pa
import pyarrow.parquet as pq


def rows(start, stop):
    numbers = range(start, stop)
    return pa.table(
        {
            "id": pa.array(numbers, pa.int64()),
            "text": [None if n % 7 == 3 else f"row {n}" for n in numbers],
            "list": pa.array([list(range(n % 4)) for n in numbers], pa.list_(pa.int64())),
        }
    )


def write_parquet(folder, sizes=(23, 1, 0, 36), group=10):
    """Write files with these counts of rows, whose ids count from 0."""
    folder.mkdir(exist_ok=True)
    start = 0
    for number, size in enumerate(sizes):
        table = rows(0, start + size + 1).slice(start, size)
        pq.write_table(table, folder / f"part-{number}.parquet", row_group_size=group)
        start += size
    return folder


def ids(items):
    return [n for item in items for n in _ids(item)]


def _ids(item):
    return [item["id"]] if isinstance(item, dict) else item["id"].to_pylist()


def whole(batches):
    return pa.Table.from_batches(list(batches))


def stopped_after(node, count):
    """Return the first items and the state after them, as it comes back from a file."""
    with node:
        cursor = iter(node)
        items = [next(cursor) for _ in range(count)]
        return items, json.loads(json.dumps(node.state_dict()))
