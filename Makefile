PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test lint pytest setup bench

run: $(VENV)/.base
	$(BIN)/python run_lab.py spec/demo.json ppo_cartpole train

test: $(VENV)/.all
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/.all
	$(BIN)/pytest --numprocesses 2 --dist worksteal

setup: $(VENV)/.all

bench: $(VENV)/.all
	$(BIN)/python benchmarks/speed.py $(CASES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[atari,box2d,keras,minari,mujoco,onnx,pettingzoo,ray,tensorboard,unity,video,dev]"
	touch $@ $(VENV)/.base
