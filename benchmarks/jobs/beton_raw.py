"""FFCV's own format, with raw images."""

from benchmarks.betons import beton_job

job = beton_job("raw", "raw images")
