"""The fine-tuning and pre-training examples, small and on generated data."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from text_samples import texts, trained, write_jsonl

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, *arguments):
    runpy.run_path(str(EXAMPLES / name))["main"](list(map(str, arguments)))


def test_both_loaders_fine_tune_on_the_same_tokens(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained("bpe"), eos_token="</s>"
    )
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 1, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=300, bos_token_id=3, eos_token_id=3, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = zip(texts(32, 1, longest=4), texts(32, 2), strict=True)
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": p + "?", "response": r} for p, r in pairs])
    options = "--epochs 2 --lr 0.01 --max-length 32 --max-tokens 128 --torch-workers 0"
    run("finetune_lm.py", data, "--model", tmp_path, *options.split())
    found = re.findall(r"loss (\S+), \d+ steps, (\d+) tokens, (\d+)%", capsys.readouterr().out)
    losses, tokens, padding = zip(*([float(x) for x in line] for line in found), strict=True)
    assert losses[1] < losses[0] and losses[3] < losses[2]
    assert len(set(tokens)) == 1 and padding[0] < padding[2]


@pytest.mark.parametrize("mode", ["split", "fit"])
def test_an_interrupted_pre_training_prints_the_same_losses(mode, tmp_path, capsys, monkeypatch):
    corpora = [
        write_jsonl(tmp_path / f"{size}.jsonl", [{"text": text} for text in texts(9, size, size)])
        for size in (3, 12)
    ]
    options = "--weights 1 3 --length 24 --batch-size 2 --width 8 --layers 1 --steps 9"

    def pretrain(checkpoint):
        saving = "--save-every", 3, "--checkpoint", tmp_path / checkpoint
        run("pretrain_mix.py", *corpora, *options.split(), "--mode", mode, *saving)
        return re.findall(r"step \d+: loss \d.*", capsys.readouterr().out)

    def save_once(checkpoint, path, save=torch.save):
        if checkpoint["step"] > 3:
            raise KeyboardInterrupt
        save(checkpoint, path)

    whole = pretrain("whole.pt")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "save", save_once)
        pretrain("stopped.pt")
    capsys.readouterr()
    assert len(whole) == 9 and pretrain("stopped.pt") == whole[3:]
