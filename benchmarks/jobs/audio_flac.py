"""FLAC files to 16 kHz mono."""

from benchmarks.sounds import audio_job

job = audio_job("flac")
