"""A pasted table or CSV is shown as it is: no setting is invented, and no row is dropped in silence."""

import json

import pytest

from metal_decode.results import storage
from tests.records import row
from tests.support import cli, refusal

SHEET = "build_commit,backends,model_filename,model_size,model_n_params,n_threads,n_prompt,n_gen,avg_ts,stddev_ts\n"


def table(*rows, columns="backend", size="1.00 GiB"):
    lines = [f"| model | size | {columns} | test | t/s |", *(f"| llama 1B Q8_0 | {size} | {each} |" for each in rows)]
    return "\n".join(lines) + "\n"


ONE = table("Metal,BLAS | tg128 | 50.00 ± 0.10")


@pytest.fixture
def load(tmp_path):
    def read(text):
        (tmp_path / "pasted").write_text(text)
        return storage.load([tmp_path / "pasted"])

    return read


@pytest.mark.parametrize(("build", "flash"), [("build: abc (5761)", False), ("build: abc (10700)", None), ("", None)])
def test_a_table_claims_only_the_settings_that_it_shows(load, build, flash):
    (arm,) = load(ONE + build)[0].arms
    assert (arm.flash_attention, arm.detail) == (flash, "")
    both = ONE + table("Metal,BLAS | 6 | tg128 | 40.00 ± 0.10", columns="backend | threads")
    assert [arm.label for arm in load(both)[0].arms] == ["llama-bench", "llama-bench -t 6"]


def test_a_bold_row_and_a_forks_depth_are_read(load):
    arms = load(table("CPU | tg32 | **19.75 ± 0.20**", "CPU | tg32@pp4096 | 11.00 ± 0.20"))[0].arms
    assert [(arm.depth, arm.printed[0].tokens_per_s) for arm in arms] == [(0, 19.75), (4096, 11)]


@pytest.mark.parametrize("rest", ["| llama 1B Q8_0 | 1.00 GiB | CPU | tg1", "| a | b | CPU | xx9 | 1.00 ± 0.10 |"])
def test_a_row_that_cannot_be_read_is_told(load, rest):
    assert [w.message[-13:] for w in load(ONE + rest)[0].warnings if w.code == "skipped"] == ["being line 3."]


def test_another_tools_table_is_not_taken_for_llama_benchs(tmp_path):
    (tmp_path / "pasted").write_text("| model | test | t/s | ttfr (ms) |\n| a | tg128 | 40.00 ± 0.10 | |\n")
    assert "neither" in refusal("report", tmp_path / "pasted")


def test_files_of_one_type_are_told_apart_by_size(load):
    names = [record.model.name for record in load(ONE + ONE.replace("1.00 GiB", "1.21 GiB"))]
    assert names == ["llama 1B Q8_0 (1.00 GiB)", "llama 1B Q8_0 (1.21 GiB)"]


@pytest.mark.parametrize("form", ["{0}build: a (1)\n{0}build: b (2)\n", "build: a (1)\n{0}build: b (2)\n{0}"])
def test_each_table_gets_its_own_build(load, form):
    assert [arm.build for arm in load(form.format(ONE))[0].arms] == ["a", "b"]


def test_a_model_with_only_mixed_tests_is_left_out_with_a_warning(load):
    (record,) = load(ONE + "| qwen3 | 7.50 GiB | CUDA | pp512+tg128 | 42.00 ± 0.10 |\n")
    assert any("-pg tests of qwen3" in warning.message for warning in record.warnings)


@pytest.mark.parametrize(
    ("cells", "speed"),
    [('"1,566",0.2', 1566), ('"1,566.5",0.2', 1566.5), ('"1,566","0,2"', 1.566), ('"1.566,5","0,2"', 1566.5)],
)
def test_a_commas_meaning_is_told_from_the_row(load, cells, speed):
    assert load(f"{SHEET}abc,CPU,m.gguf,1,1,4,0,128,{cells}\n")[0].arms[0].printed[0].tokens_per_s == speed


@pytest.mark.parametrize("form", ["md", "html", "csv"])
def test_a_report_names_no_folder(tmp_path, form):
    (path := tmp_path / "ada l/pasted").parent.mkdir()
    path.write_text(ONE + "| cut 1")
    assert "ada l" not in cli("report", path, "--format", form).stdout


def test_a_paste_that_starts_in_the_middle_of_a_table_is_told(load):
    assert "skipped" in {warning.code for warning in load(ONE.splitlines()[1] + "\n" + ONE)[0].warnings}


def test_a_table_beside_json_adds_only_the_tests_that_the_json_lacks(load):
    both = json.dumps([row()]) + "\n" + table("CPU | tg32 | 50.00 ± 0.25", "CPU | tg32 | 70.00 ± 0.25")
    assert [[test.tokens_per_s for test in record.arms[0].printed] for record in load(both)] == [[], [70]]
