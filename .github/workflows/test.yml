name: test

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
      - run: PATH="$PATH:$MAMBA_ROOT_PREFIX/envs/tools/bin" make test
      - run: .venv/bin/metal-decode doctor
        if: ${{ !cancelled() }}
