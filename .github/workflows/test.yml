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
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install what emulates Metal, NEON and AVX-512
        run: sudo apt-get update && sudo apt-get install -y clang-19 libclang-rt-19-dev g++-aarch64-linux-gnu qemu-user libsimde-dev
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: tools
          create-args: -c conda-forge llama.cpp=9222=cpu*
          init-shell: none
      # Tests that need the outside data of docs/development.md skip here, each with its reason.
      - run: PATH="$PATH:$MAMBA_ROOT_PREFIX/envs/tools/bin" make test-all
      - run: .venv/bin/metal-decode doctor
        if: ${{ !cancelled() }}

  # Apple's compiler must accept every kernel source that MLX emits. No kernel runs.
  metal-compile:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Get Apple's Metal compiler, which Xcode 26 no longer includes
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: xcrun -sdk macosx metal --version # Without the compiler, the test would skip.
      - run: make test-all ARGS="-n 0 -m apple_compiler"

  # The hosted runners have a virtual GPU, which lacks some features and can hang. Its timings mean nothing.
  metal-run:
    runs-on: macos-15
    continue-on-error: true
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test-metal ARGS="-n 0"
      - run: .venv/bin/metal-decode doctor
        if: ${{ !cancelled() }}
