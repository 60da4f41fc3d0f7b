PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXTRAS := atari,box2d,keras,minari,mlflow,mujoco,onnx,pettingzoo,ray,tensorboard,unity,video,wandb,dev
LOWEST := .venv-lowest
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# It asks for Python 3.12, but runs on 3.11 too.
TORCHARC := pip install --quiet --no-deps --ignore-requires-python torcharc==2.1.2

.PHONY: run test lint docs pytest setup bench lowest

run: $(VENV)/.base
	$(BIN)/python run_lab.py spec/demo.json ppo_cartpole train

test: $(VENV)/.all
	$(MAKE) --no-print-directory --jobs 2 pytest lint docs

lint: $(VENV)/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, in site/. A broken link fails the build. Its search needs a server: .venv/bin/mkdocs serve
docs: $(VENV)/.all
	$(BIN)/mkdocs build

pytest: $(VENV)/.all
	$(BIN)/pytest --numprocesses 2 --dist worksteal

setup: $(VENV)/.all

bench: $(VENV)/.all
	$(BIN)/python benchmarks/speed.py $(CASES)
	$(if $(CASES),,$(BIN)/python benchmarks/three_keys.py scores)
	$(if $(CASES),,$(BIN)/python benchmarks/three_keys.py time)
	$(if $(CASES),,$(BIN)/python benchmarks/three_keys.py sac)

# The tests, on the lowest version of each library that pyproject.toml allows.
lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	grep -oE '[A-Za-z0-9_-]+(\[[a-z0-9-]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/(\[.*\])?>=/==/' > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/pins.txt --editable ".[$(EXTRAS)]"
	$(LOWEST)/bin/python -m $(TORCHARC)
	$(LOWEST)/bin/pytest --numprocesses 2 --dist worksteal

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.all: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$(EXTRAS)]"
	$(BIN)/python -m $(TORCHARC)
	touch $@ $(VENV)/.base
