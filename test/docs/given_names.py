"""The names that snippets use without making them: some for all, and some for one page."""

import contextlib
import gzip
import hashlib
import itertools
import logging
import sys
import threading
import types
from functools import partial
from pathlib import Path

import numpy as np
import torch
from made_up_files import classes, film, jpeg, make_files, reviews, tone, write_files
from manual import blocks_of
from torchvision.transforms import v2

import spdl_nodes as sn
from spdl_nodes import media, vision


def common():
    mask, boxes = np.zeros((256, 256), np.uint8), [[1, 1, 20, 20]]
    sample = {"image": jpeg(256), "label": 1, "mask": mask, "boxes": boxes, "caption": "a cat"}
    samples = sn.source([sample] * 2)
    modules = {"sn": sn, "V": vision, "media": media, "torch": torch, "np": np, "v2": v2}
    modules |= {module.__name__: module for module in (contextlib, itertools, logging)}
    return modules | {
        "__name__": "snippet",
        "Path": Path,
        "samples": samples,
        "batches": samples.batch(2),
        "node": samples.batch(2),
        "dataset": torch.utils.data.TensorDataset(torch.arange(8.0)[:, None]),
        "train": sn.source(range(8)).shuffle().map(float).batch(2).collate(),
        "model": torch.nn.Linear(1, 1),
        "mean": (0.485, 0.456, 0.406),
        "std": (0.229, 0.224, 0.225),
        "path": Path("checkpoint.pt"),
        "folder": "checkpoint",
        "step": torch.sum,
    }


def for_media():
    frames = torch.zeros(2, 3, 240, 320, dtype=torch.uint8)
    return {
        "audio": media.Audio(tone(0.2), 8000),
        "clip": frames,
        "other": frames,
        "pieces": [(frames, torch.zeros(2, 3200))],
        "src": film(),
    }


def for_encoding(server, monkeypatch):
    corners = "".join(f"{i & 1} {i >> 1 & 1} {i >> 2}\n" for i in range(8))
    write_files({"a: b.cube": f"LUT_3D_SIZE 2\n{corners}".encode()})
    names = for_media()
    return names | {
        "image": names["clip"][0],
        "frames": names["clip"],
        "samples": tone(0.2),
        "pieces": [(torch.zeros(1, 3, 720, 1280, dtype=torch.uint8), torch.zeros(2, 1600))],
        "recordings": sn.source([{"audio": names["audio"]}]),
        "path": "a: b.cube",
        "title": "A title",
    }


def for_video(server, monkeypatch):
    write_files(classes("train", "mp4", film(), 16))
    return {"embed": torch.sum}


def for_gpu(server, monkeypatch):
    return {"frames": torch.zeros(1, 1620, 1920, dtype=torch.uint8)}


def for_nodes(server, monkeypatch):
    return {
        "keys": sn.source(["kept", "local", "remote"]),
        "store": {"kept": b"1"},
        "origin": str,
        "read_file": str.encode,
        "download": str.encode,
    }


def for_distributed(server, monkeypatch):
    return {"model": torch.nn.Sequential(Floats(), torch.nn.Linear(3, 2))}


class Floats(torch.nn.Module):
    def forward(self, images):
        return images[:, :, 0, 0].float()


def for_storage(server, monkeypatch):
    make_files("a.csv.gz")
    digest = hashlib.sha256(gzip.compress(reviews(), mtime=0)).hexdigest()
    return {"urls": [f"{server.url}/a.csv.gz"], "digests": {"a.csv.gz": digest}, "get_token": str}


def for_text(server, monkeypatch):
    return {
        "batch": next(sn.source([[5, 6]]).pack(4).batch(1).collate()),
        "load_batch": len,
    }


def for_workers(server, monkeypatch):
    return {"urls": ["1", "2"], "download": str.encode, "parse": int}


def for_config(server, monkeypatch):
    make_files("train")
    Path("train.yaml").write_text(blocks_of("config.md", "yaml")[0].text)
    provide_project(monkeypatch)
    return {}


def provide_project(monkeypatch):
    project = types.ModuleType("project")
    project.data = types.ModuleType("project.data")
    project.data.relabel = dict
    monkeypatch.setitem(sys.modules, "project", project)
    monkeypatch.setitem(sys.modules, "project.data", project.data)


def for_stats(server, monkeypatch):
    def load(name):
        assert warned.wait(60)

    warned, handler = threading.Event(), logging.Handler()
    handler.emit = lambda record: "has waited" in record.getMessage() and warned.set()
    monkeypatch.setattr(logging.getLogger("spdl_nodes"), "handlers", [handler])
    return {
        "Photos": Photos,
        "augment": augment,
        "load": load,
        "wandb": types.SimpleNamespace(log=dict),
    }


class Photos:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return range(400)[index]


def augment(photo):
    return -photo


def for_tuning(server, monkeypatch):
    monkeypatch.setattr(sn, "profile", partial(sn.profile, seconds=0.002, processes=False))
    settings = b'{"version": 1, "settings": {"map(float)": {"workers": 2}}}'
    write_files({".spdl-nodes-tune/project-data-train/settings.json": settings})
    return {}


#: A page that is not here gets the common names alone.
FOR_PAGE = {
    "config.md": for_config,
    "distributed.md": for_distributed,
    "encoding.md": for_encoding,
    "gpu.md": for_gpu,
    "nodes.md": for_nodes,
    "stats.md": for_stats,
    "storage.md": for_storage,
    "text.md": for_text,
    "tuning.md": for_tuning,
    "video.md": for_video,
    "workers.md": for_workers,
}
