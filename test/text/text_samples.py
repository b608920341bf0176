"""Documents, and tokenizers trained on them."""

import json
import random
from functools import cache
from itertools import pairwise

import numpy as np

WORDS = ["the", "a", "of", "loader", "token", "batch", "naïve", "数据", "row", "pack", "🙂"]


def texts(count, seed=0, longest=12):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(0, longest))) for _ in range(count)]


def documents(lengths):
    """No two tokens are equal, and none is below 10."""
    ends = np.cumsum([10, *lengths]).tolist()
    return [list(range(start, stop)) for start, stop in pairwise(ends)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trained(kind):
    """Return a fresh tokenizer, in which [PAD] is 0, [UNK] 1, [CLS] 2 and </s> 3."""
    from tokenizers import Tokenizer

    return Tokenizer.from_str(_trained(kind))


@cache
def _trained(kind):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    options = {"special_tokens": ["[PAD]", "[UNK]", "[CLS]", "</s>"], "show_progress": False}
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, **options)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(("</s>", 3), ("[CLS]", 2))
        trainer = trainers.WordPieceTrainer(vocab_size=70, **options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=50, unk_token="[UNK]", **options)
    tokenizer.train_from_iterator(texts(50), trainer)
    return tokenizer.to_str()


def as_lists(row):
    return {name: value.tolist() for name, value in row.items()}


def pieces(rows):
    """Return the stretches of documents in packed rows."""
    return [
        row["tokens"][row["document_ids"] == number].tolist()
        for row in rows
        for number in range(1, int(row["document_ids"].max()) + 1)
    ]


class Counting:
    """A dataset that counts its reads."""

    def __init__(self, items):
        self.items, self.reads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.items[index]
