"""FFCV's own format, with JPEGs."""

from benchmarks.betons import beton_job

job = beton_job("jpg", "JPEGs")
