"""JSONL to packed batches of tokens, beside the bare tokenizer and `datasets` streaming."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from benchmarks.job import Job

LENGTH, BATCH, BATCHES = 2048, 8, 64
FILES = 8
EOS = 0
OURS = ("torch", "tokenizers", "spdl_nodes.text")


def make_corpus(folder):
    """Write documents of Zipf-distributed words, and a byte-level BPE trained on them."""
    import numpy as np
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    rng = np.random.default_rng(0)
    syllables = [a + b + c for a in "tnsrhldcmfpgwb" for b in "eaoiu" for c in ("", "n", "r", "s")]
    sizes = np.sort(rng.integers(1, 5, 100_000))
    parts = rng.integers(len(syllables), size=(len(sizes), 4)).tolist()
    words = [
        "".join(syllables[n] for n in row[:size]) for row, size in zip(parts, sizes, strict=True)
    ]
    words[2], words[9], words[40] = "and,", "it.", "é.\n\n"
    shares = np.cumsum(1 / np.arange(1, len(words) + 1))
    texts = [
        " ".join(words[n] for n in np.searchsorted(shares, rng.random(length) * shares[-1]))
        for length in np.clip(rng.lognormal(5.7, 1, 2400), 5, 5000).astype(int)
    ]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=32_000,
        special_tokens=["<eos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts[:1000], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    # Each file ends with the document that completes its share of the batches.
    counted = zip(texts, tokenizer.encode_batch_fast(texts), strict=True)
    for number in range(FILES):
        left = job.items // FILES
        with open(folder / f"part-{number}.jsonl", "w") as file:
            while left:
                text, encoding = next(counted)
                size = len(encoding) + 1
                if size > left:
                    text, size = " ".join(words[:1] * (left - 1)), left
                    assert len(tokenizer.encode(text)) == left - 1
                left -= size
                print(json.dumps({"id": left, "text": text}), file=file)


job = Job(
    title=f"JSONL -> BPE -> batches of {BATCH} packed rows of {LENGTH} (an item is a token)",
    items=BATCHES * BATCH * LENGTH,
    describe=lambda tokens: f"{tokens.dtype} {tuple(tokens.shape)}",
    expected=f"torch.int64 {(BATCH, LENGTH)}",
    count=lambda tokens: tokens.numel(),
    make_data=make_corpus,
)


def files(folder):
    return sorted(map(str, folder.glob("*.jsonl")))


def ours(folder, workers, **options):
    import spdl_nodes as sn

    loader = (
        sn.read_jsonl(files(folder), **options)
        .tokenize(folder, workers=workers)
        .pack(LENGTH, eos=EOS)
        .batch(BATCH)
        .collate()
    )
    return lambda: (batch["tokens"] for batch in loader)


job.loader("spdl_nodes", imports=OURS)(ours)


@job.loader("spdl_nodes-streamed", imports=OURS)
def ours_streamed(folder, workers):
    return ours(folder, workers, indexed=False)


def load_tokenizer(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def bare_tokenizer(folder, batch_size, run):
    """The ceiling: the texts are in memory, and the ids are only counted."""
    import torch

    tokenizer, stand_in = load_tokenizer(folder), torch.zeros(BATCH, LENGTH, dtype=torch.int64)
    texts = []
    for path in files(folder):
        with open(path) as file:
            texts += [json.loads(line)["text"] for line in file]
    batches = [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]

    def count(batch):
        return sum(map(len, tokenizer.encode_batch_fast(batch))) + len(batch)

    return lambda: [stand_in] * (sum(run(count, batches)) // stand_in.numel())


@job.loader("tokenizer-alone", imports=("torch", "tokenizers"))
def in_its_own_pool(folder, workers):
    os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS=str(workers))
    return bare_tokenizer(folder, 1000, map)


@job.loader("tokenizer-alone-threads", imports=("torch", "tokenizers"))
def on_threads(folder, workers):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return bare_tokenizer(folder, 32, ThreadPoolExecutor(workers).map)


def streaming(folder, processes):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets
    import numpy as np
    import torch

    tokenizer = load_tokenizer(folder)
    rows = datasets.Dataset.from_json(
        files(folder), streaming=True, cache_dir=str(folder / "cache")
    )

    class Packed(torch.utils.data.IterableDataset):
        def __iter__(self):
            held, worker = np.empty(0, np.int64), torch.utils.data.get_worker_info()
            # `iter` does not divide the files among a DataLoader's workers.
            own = rows.shard(worker.num_workers, worker.id) if worker else rows
            for table in own.with_format("arrow").iter(batch_size=1000):
                found = tokenizer.encode_batch_fast(table["text"].to_pylist())
                ids = np.fromiter(chain.from_iterable([*each.ids, EOS] for each in found), np.int64)
                held = np.concatenate([held, ids])
                whole = len(held) // (BATCH * LENGTH) * BATCH * LENGTH
                yield from map(torch.tensor, held[:whole].reshape(-1, BATCH, LENGTH))
                held = held[whole:]

    options = {"num_workers": processes, "persistent_workers": True} if processes else {}
    return torch.utils.data.DataLoader(Packed(), None, **options).__iter__


@job.loader("datasets", imports=("torch", "tokenizers", "datasets"))
def datasets_in_one_process(folder, workers):
    os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS=str(workers))
    return streaming(folder, 0)


@job.loader("datasets-workers", imports=("torch", "tokenizers", "datasets"))
def datasets_in_workers(folder, workers):
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return streaming(folder, workers)
