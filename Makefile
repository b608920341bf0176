# Each target but the GPU ones first sets up what it needs in .venv; see docs/install.md.

# Passed through the environment and unexpanded, so that any character in a path stays text.
override FOLDER := $(value FOLDER)
override PYTHON := $(value PYTHON)
export FOLDER PYTHON

SETUP := bash scripts/setup.sh
RUN := .venv/bin/python -m
GPU_CHECK := "$${PYTHON:-$(firstword $(wildcard .venv/bin/python) python3)}" scripts/gpu_check.py
FOR_PYTHON := 3.12

.PHONY: help demo test test-3.14 lint bench fuzz soak tsan scale dist check-dist gpu-check gpu-wheels
# The targets share one .venv.
.NOTPARALLEL:

help:
	@echo 'make demo [FOLDER=path]  train briefly on a folder of images, resume, and compare speeds'
	@echo 'make test                run the tests'
	@echo 'make test-3.14           run the core tests on Python 3.14 and 3.14t, from conda-forge'
	@echo 'make lint                run ruff and mypy'
	@echo 'make bench               run the benchmarks'
	@echo 'make fuzz [FUZZ=options] fuzz each parser for ten minutes under sanitizers; needs clang'
	@echo 'make soak [SOAK=options] run mixed graphs for 30 minutes, with faults'
	@echo 'make tsan                run the native threads under ThreadSanitizer'
	@echo 'make scale               measure time and memory at one and ten times the data'
	@echo 'make dist                build an sdist and a self-contained wheel into dist/'
	@echo 'make check-dist          install those, and the git repository, elsewhere and run the demo'
	@echo 'make gpu-check           build, then run every GPU test and benchmark; needs no network'
	@echo 'make gpu-wheels          download what gpu-check lacks on an offline machine'

demo:
	@$(SETUP) demo
	@$(RUN) spdl_nodes demo $${FOLDER:+-- "$$FOLDER"}

test:
	@$(SETUP) test
	OMP_WAIT_POLICY=passive $(RUN) pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-3.14:
	@$(SETUP) test
	bash scripts/test_python314.sh

lint:
	@$(SETUP) test lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy

bench:
	@$(SETUP) bench
	$(RUN) benchmarks
	$(RUN) benchmarks.turns
	$(RUN) benchmarks.parsers
	$(RUN) benchmarks.ranks
	$(RUN) benchmarks.tuner

fuzz:
	@$(SETUP)
	$(RUN) fuzz $(FUZZ)

soak:
	@$(SETUP) test
	$(RUN) soak $(SOAK)

tsan:
	@$(SETUP) test
	$(RUN) soak.tsan

scale:
	@$(SETUP) test
	$(RUN) soak.scale

dist:
	@$(SETUP) dist
	$(RUN) scripts.dist build

check-dist: dist
	$(RUN) scripts.dist check $(CHECK)

gpu-check:
	$(GPU_CHECK)

gpu-wheels:
	$(GPU_CHECK) --fetch $(FOR_PYTHON)
