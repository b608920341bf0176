"""Pre-train a small transformer on a weighted mix of corpora. Kill it, and it resumes exactly.

    python examples/pretrain_mix.py 'web/*.jsonl' 'code/*.jsonl' --weights 3 1 --tokenizer gpt2

Each line of a corpus is {"text": ...}. The weights are shares of the tokens, however long each
corpus's documents are. Run it again after any stop: from the last checkpoint on, it prints the very
losses that it would have printed.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import spdl_nodes as sn

HEADS = 4


def make_loader(args, tokenizer):
    corpora = [
        sn.read_jsonl(pattern).shuffle(seed=number).shard().repeat().tokenize(tokenizer)
        for number, pattern in enumerate(args.corpora)
    ]
    return (
        sn.merge(*corpora, weights=args.weights, by="tokens")
        .pack(args.length, mode=args.mode, eos=tokenizer.eos_id)
        .batch(args.batch_size)
        .collate()
        .prefetch(2)
    )


class Model(nn.Module):
    def __init__(self, vocab_size, length, width, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, HEADS, 4 * width, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, tokens, positions, document_ids):
        """Return the loss of predicting each token from those before it in its own document."""
        visible = (document_ids[:, :, None] == document_ids[:, None, :]).tril()
        hidden_from = ~visible.repeat_interleave(HEADS, dim=0)
        x = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            x = layer(x, hidden_from)
        # The first token of a document and all padding have position 0.
        targets = tokens.masked_fill(positions == 0, -100)[:, 1:]
        return nn.functional.cross_entropy(self.head(x[:, :-1]).flatten(0, 1), targets.flatten())


def save_checkpoint(path, parts, step):
    # Renamed into place, so that a kill while saving leaves the previous checkpoint whole.
    partial = path.with_name(f"{path.name}.partial")
    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, partial)
    partial.replace(path)


def load_checkpoint(path, parts):
    """Return the number of steps that are done."""
    if not path.exists():
        return 0
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    print(f"Resuming from {path} after step {checkpoint['step']}")
    return checkpoint["step"]


def train(args):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = sn.text.Tokenizer(args.tokenizer, add_special_tokens=False)
    torch.manual_seed(0)
    model = Model(tokenizer.vocab_size, args.length, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    with make_loader(args, tokenizer).to_device(device) as loader:
        # The loader's state is a place in each corpus, and holds no text.
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        done = load_checkpoint(args.checkpoint, parts)
        for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step}: loss {loss.item():.6f}", flush=True)
            if step % args.save_every == 0 or step == args.steps:
                save_checkpoint(args.checkpoint, parts, step)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", nargs="+", help="for each, a JSONL file or a pattern")
    parser.add_argument("--weights", nargs="+", type=float, help="equal by default")
    parser.add_argument("--tokenizer", default="bytes", help="a hub name or a folder")
    parser.add_argument("--mode", choices=["split", "fit"], default="split")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--checkpoint", type=Path, default=Path("pretrain.pt"))
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    train(parser.parse_args(argv))


if __name__ == "__main__":
    main()
