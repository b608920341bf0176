"""Speech recognition with CTC, on batches of utterances of similar length.

    python examples/speech_batches.py LibriSpeech/train-clean-100

The folder is laid out like LibriSpeech: each line of a `*.trans.txt` is the name of a FLAC file
beside it, and then what is said. A batch holds as many utterances as fit `--batch-seconds`.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import spdl_nodes as sn
from spdl_nodes import media

RATE, WINDOW, HOP, STRIDE = 16_000, 400, 160, 2
#: The first stands for CTC's blank.
LETTERS = "_ 'ABCDEFGHIJKLMNOPQRSTUVWXYZ"


def utterances(root):
    for listing in sorted(root.rglob("*.trans.txt")):
        for line in listing.read_text().splitlines():
            name, _, text = line.partition(" ")
            yield {"audio": sn.File(listing.with_name(f"{name}.flac")), "text": text}


def with_duration(sample):
    return {**sample, "seconds": media.probe(sample["audio"]).duration_seconds}


def make_loader(args, device):
    if not (samples := list(utterances(args.data))):
        raise SystemExit(f"{args.data} holds no *.trans.txt")
    # Only headers are read to sort by length. The audio is decoded once it has its batch.
    return (
        sn.source(samples)
        .shuffle(seed=0)
        .map(with_duration, workers=args.workers)
        .bucket("seconds", max_tokens=args.batch_seconds, too_long="alone")
        .fields(
            audio=[media.DecodeAudio(RATE, channels=1), media.PadAudio()],
            seconds=None,
            workers=args.workers,
        )
        .prefetch(2)
        .to_device(device)
    )


class Recogniser(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.shorten = nn.Conv1d(WINDOW // 2 + 1, width, 5, STRIDE, padding=2)
        self.recur = nn.GRU(width, width, 2, batch_first=True, bidirectional=True)
        self.spell = nn.Linear(2 * width, len(LETTERS))

    def forward(self, audio, lengths):
        spectrum = torch.stft(audio[:, 0], WINDOW, HOP, window=self.window, return_complex=True)
        features = self.shorten(spectrum.abs().log1p()).relu().transpose(1, 2)
        steps = lengths.cpu() // HOP // STRIDE + 1
        packed = nn.utils.rnn.pack_padded_sequence(features, steps, True, enforce_sorted=False)
        states, _ = nn.utils.rnn.pad_packed_sequence(self.recur(packed)[0])
        return self.spell(states).log_softmax(-1), steps


def main(argv=None):
    args = parse_arguments(argv)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    model = Recogniser(args.width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    with make_loader(args, device) as loader:
        for epoch in range(args.epochs):
            total = count = heard = padded = 0
            for batch in loader:
                audio, lengths, texts = batch["audio"], batch["audio_lengths"], batch["text"]
                scores, steps = model(audio, lengths)
                letters = torch.tensor([LETTERS.index(c) for c in "".join(texts)], device=device)
                sizes = torch.tensor([len(text) for text in texts])
                loss = nn.functional.ctc_loss(scores, letters, steps, sizes, zero_infinity=True)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total, count = total + loss.item() * len(texts), count + len(texts)
                heard, padded = heard + lengths.sum().item(), padded + audio.numel()
            print(
                f"epoch {epoch + 1}: loss {total / count:.3f}, {count} utterances, "
                f"{1 - heard / padded:.0%} padding"
            )


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder of FLAC files and *.trans.txt")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-seconds", type=float, default=300, help="padding included")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=8)
    return parser.parse_args(argv)


if __name__ == "__main__":
    main()
