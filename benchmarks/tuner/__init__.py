"""How near `spdl-nodes tune` takes mistuned graphs to their best: `python -m benchmarks.tuner`."""
