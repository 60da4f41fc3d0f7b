name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install
        run: >
          python -m pip install --constraint constraints.txt --editable
          ".[atari,box2d,keras,minari,mujoco,onnx,pettingzoo,ray,tensorboard,unity,video,dev]"
      - name: Test
        if: runner.os != 'Windows'
        run: python -m pytest --numprocesses 2 --dist worksteal
      # The other tests send POSIX signals, or open a pseudo-terminal.
      - name: Test training, workers and search
        if: runner.os == 'Windows'
        run: python -m pytest tests/agent tests/space tests/spec tests/search/test_space.py tests/test_portable.py

  lowest:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lowest
