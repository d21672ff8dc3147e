"""What `compare` learns of a llama-bench, and when it gives that peer no verdict."""

import pytest

from metal_decode.bench import host
from tests.fakes import calls_of, fake_llama_bench
from tests.support import cli_json, warning_codes

pytestmark = pytest.mark.usefixtures("native", "no_workers")


@pytest.fixture
def compare(tiny):
    def run(binary, *options):
        return cli_json("compare", tiny, "-n", 2, "-r", 2, "-t", 1, "--rounds", 2, "--llama-bench", binary, *options)

    return run


def reasons(record):
    return [pair["reason"] for pair in record["comparisons"]]


@pytest.mark.slow
@pytest.mark.parametrize(("default", "expected"), [(0, [False, True]), (-1, [None, False, True]), (1, [True, False])])
def test_a_build_runs_at_its_own_flash_attention_default_and_no_setting_runs_twice(
    compare, tiny, tmp_path, default, expected
):
    binary = fake_llama_bench(tmp_path, tiny, "0123abc", flash=default)
    assert [arm["flash_attention"] for arm in compare(binary, "--flash-attention")["arms"][1:]] == expected
    assert len(calls_of(binary)) == 2 * len(expected)


@pytest.mark.slow
def test_a_debug_build_gets_no_verdict(compare, tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny, log="warning: debug build, performance may be affected\n")
    assert reasons(compare(binary)) == ["llama-bench is a debug build"]


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "is_valid"), [("b25346221", True), ("0123abc", False)])
def test_rpc_gets_no_verdict_unless_the_pin_only_lists_it(compare, tiny, tmp_path, commit, is_valid):
    binary = fake_llama_bench(tmp_path, tiny, commit, also="row |= dict(backends='RPC')")
    assert (reasons(compare(binary)) == [None]) == is_valid


@pytest.mark.slow
def test_a_cpu_build_whose_instruction_sets_are_unknown_gets_no_verdict(compare, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "vector_instructions", lambda: ["AVX2"])
    binary = fake_llama_bench(tmp_path, tiny)
    assert reasons(compare(binary)) == [None]
    binary.with_name("llama-cli").unlink()
    assert "are unknown" in reasons(compare(binary))[0]


@pytest.mark.slow
def test_a_test_that_the_peer_left_out_is_told(compare, tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny, also="given['-d'] = '0'")
    assert "incomplete" not in warning_codes(compare(binary))
    assert "incomplete" in warning_codes(compare(binary, "-d", "0,8"))


@pytest.mark.slow
def test_bench_may_be_a_subcommand(compare, tiny, tmp_path):
    binary = fake_llama_bench(tmp_path, tiny).rename(tmp_path / "llama")
    assert compare(binary)["arms"][1]["command"][:3] == ["llama", "bench", "-m"]
