import compileall
import importlib.util
import json
import os
import re
import sys

import mlx.core as mx
import pytest
from hypothesis import settings

from metal_decode import hub
from metal_decode.engine.selftest import mixed_type
from metal_decode.errors import SetupError
from metal_decode.kernels import cpu
from tests import models
from tests.msl import compiler, mac
from tests.sets import instruction_sets
from tests.support import ROOT, data_file, run_tool, unavailable


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Under PYTHONDONTWRITEBYTECODE, each subprocess would compile it again.
        compileall.compile_dir(ROOT / "metal_decode", quiet=2)
    if config.getoption("numprocesses", None):  # The workers inherit this. BLAS's idle threads would spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked slow.")


def pytest_generate_tests(metafunc):
    """A test with the argument `instruction_set` runs on each set that this CPU has."""
    if "instruction_set" in metafunc.fixturenames:
        metafunc.parametrize("instruction_set", instruction_sets())


def _is_slow(item):
    if not (marker := item.get_closest_marker("slow")):
        return False
    quick_ids = marker.kwargs.get("except_ids")
    return not (quick_ids and re.search(quick_ids, item.callspec.id))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("slow"):
        config.hook.pytest_deselected(items=[item for item in items if _is_slow(item)])
        items[:] = [item for item in items if not _is_slow(item)]


def pytest_terminal_summary(terminalreporter, config):
    if not config.getoption("slow"):
        terminalreporter.write_line("The tests that are marked slow were left out; `make test-all` runs them too.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("llama_cpp_python") and not importlib.util.find_spec("llama_cpp"):
        pytest.skip("llama-cpp-python is not installed")


settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """Tests never touch the user's cache, models or llama.cpp."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("METAL_DECODE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MLX_ENABLE_TF32", "0")
        patch.setenv("OLLAMA_MODELS", str(tmp_path_factory.mktemp("ollama")))
        for name in ("MODEL_PATH", "LLAMA_BENCH", "LLAMA_CPP_CHECKOUT", "METAL_DECODE_CPU_ISA"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("METAL_DECODE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def emulated_gpu(monkeypatch):
    if mx.metal.is_available():
        pytest.skip("the emulator is for machines with no Apple GPU")
    if not compiler.CLANG:
        unavailable("the Metal emulator needs clang-19 and libclang-rt-19-dev")
    mac.pretend(monkeypatch)


@pytest.fixture
def gpu(request):
    """A Mac's own GPU, and elsewhere the emulator."""
    if not mx.metal.is_available():
        request.getfixturevalue("emulated_gpu")


@pytest.fixture
def native():
    if sys.platform != "linux":
        pytest.skip("the cpu kernels are for Linux")
    try:
        return cpu.native()
    except SetupError as error:
        unavailable(str(error))


# `mlx` differs on a GPU, so it comes twice.
_FAST_SETS = ["mlx", "cpu", *(pytest.param(name, marks=pytest.mark.metal) for name in ("mlx-gpu", "metal"))]


def _ready(request):
    if needs := {"cpu": "native", "mlx-gpu": "gpu", "metal": "gpu"}.get(request.param):
        request.getfixturevalue(needs)
    return request.param.removesuffix("-gpu")


@pytest.fixture(params=["reference", *_FAST_SETS])
def kernel_set(request):
    """The name of each set in turn, with what it needs to run here."""
    return _ready(request)


@pytest.fixture(params=_FAST_SETS)
def fast_set(request):
    """The same, for a test that holds them to `reference`."""
    return _ready(request)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return models.write_gguf(tmp_path_factory.mktemp("models") / "tiny.gguf")


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """Q4_K, Q5_K and Q6_K."""
    return models.write_gguf(tmp_path_factory.mktemp("models") / "mixed.gguf", models.BLOCKY, mixed_type)


@pytest.fixture(scope="session")
def stories():
    """The arguments that name stories260K and its tokenizer."""
    return data_file("llama2c/stories260K.bin"), "--tokenizer", data_file("llama2c/tok512.bin")


@pytest.fixture(scope="session")
def story_cases():
    return json.loads(data_file("llama2c/stories260K.greedy.json").read_text())


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    return models.write_endless(tmp_path_factory.mktemp("models") / "endless.gguf")


@pytest.fixture(scope="session")
def smollm2():
    try:
        return hub.resolve("smollm2")
    except SetupError as error:
        pytest.skip(f"SmolLM2 cannot be had: {error}")


@pytest.fixture(scope="session")
def real_q4_k_s(smollm2, tmp_path_factory):
    """Trained weights in K-quant blocks that llama.cpp made."""
    folder = tmp_path_factory.mktemp("real")
    padded = models.write_padded_smollm2(folder / "padded.gguf")
    run_tool("llama-quantize", padded, folder / "smollm2-Q4_K_S.gguf", "Q4_K_S")
    padded.unlink()
    yield folder / "smollm2-Q4_K_S.gguf"
    for path in folder.iterdir():
        path.unlink()


@pytest.fixture(scope="session")
def openchat_header(tmp_path_factory):
    """The real header, with zeros for its tensors."""
    path = tmp_path_factory.mktemp("openchat") / "header.gguf"
    with path.open("wb") as file:
        file.write(data_file("openchat/header.gguf").read_bytes())
        file.truncate(4_140_385_376)
    return path


@pytest.fixture(autouse=True)
def _quick_probes(request, monkeypatch):
    """Probes are brief, and the tests that run beside this one do not count as load."""
    if not request.node.get_closest_marker("real_probes"):
        monkeypatch.setattr("metal_decode.bench.host._READ_BYTES", 1 << 20)
        monkeypatch.setattr("metal_decode.profiler.doctor._STREAM_BYTES", 1)
        for name, value in (("_DEPTH", 9), ("_LAYERS", 1), ("_STEPS", 2)):
            monkeypatch.setattr(f"metal_decode.profiler.kv_copies.{name}", value)
        monkeypatch.setattr("metal_decode.engine.microbench.SHORTEST_S", 0.0)
        monkeypatch.setattr("metal_decode.bench.load_monitor.LoadMonitor._busy_cores", lambda self: 0.0)
