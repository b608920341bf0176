# Each target first sets up what it needs in .venv; see docs/install.md.

# Passed through the environment and unexpanded, so that any character in a path stays text.
override FOLDER := $(value FOLDER)
override PYTHON := $(value PYTHON)
export FOLDER PYTHON

SETUP := bash scripts/setup.sh
RUN := .venv/bin/python -m

.PHONY: help demo test lint bench
# The targets share one .venv.
.NOTPARALLEL:

help:
	@echo 'make demo [FOLDER=path]  train briefly on a folder of images, resume, and compare speeds'
	@echo 'make test                run the tests'
	@echo 'make lint                run ruff and mypy'
	@echo 'make bench               run the benchmarks'

demo:
	@$(SETUP) demo
	@$(RUN) spdl_nodes demo $${FOLDER:+-- "$$FOLDER"}

test:
	@$(SETUP) test
	$(RUN) pytest

lint:
	@$(SETUP) test lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

bench:
	@$(SETUP) bench
	$(RUN) benchmarks
