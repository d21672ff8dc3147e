name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make lint
      - run: .venv/bin/shellcheck .ci/run results/remake.sh

  # The peer behind every published figure. It compiles for several minutes.
  llama-cpp-python:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make install
      - run: .venv/bin/pip install llama-cpp-python && .venv/bin/python -c "import llama_cpp"
      - run: make test-all ARGS="-m llama_cpp_python"
      - run: .venv/bin/metal-decode compare smollm2 --peer llama-cpp-python -n 8 -r 2 --rounds 2

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15] # macos-15 is Apple Silicon, with a virtual GPU: its timings mean nothing.
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install the Metal emulator's compiler
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y clang-19 libclang-rt-19-dev
      - uses: mamba-org/setup-micromamba@v2
        if: runner.os == 'Linux'
        with:
          environment-name: tools
          create-args: -c conda-forge llama.cpp=9222=cpu*
          init-shell: none
      # Tests that need the outside data of docs/development.md skip here, each with its reason.
      - run: PATH="$PATH:$MAMBA_ROOT_PREFIX/envs/tools/bin" make test-all
      - run: .venv/bin/metal-decode doctor
        if: ${{ !cancelled() }}
