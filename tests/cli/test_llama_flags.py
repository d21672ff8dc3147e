"""The flags of llama-bench, llama-cli and llama-server either work, or get one true line."""

import csv
import io
import json
import re

import pytest

from metal_decode.cli import llama_flags, main
from metal_decode.kernels import apple
from metal_decode.utils.integers import parse_ranges
from tests.support import cli, cli_json, refusal, run_tool, validate

QUICK = ("-n", 2, "-r", 2)


def translated(command, *words):
    return llama_flags.translate(main.commands[command], words)


def test_the_reference_command_works_as_it_is_pasted(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("bench", "-m", tiny, *"-n 32 -r 5 -t 8 -ngl 99 -b 2048 -ub 512 -o json -oe md".split())  # noqa: SIM905
    validate(record := json.loads(result.stdout))
    assert (record["arms"][0]["n_gen"], len(record["arms"][0]["samples_ns"])) == (32, 5)
    assert "| tg32 |" in result.stderr and "-ub has no effect" in result.stderr
    assert ("-ngl has no effect" in result.stderr) == (not apple.has_gpu())
    assert list(tmp_path.iterdir()) == []


def test_a_files_suffix_chooses_its_format(tiny, tmp_path):
    starts = {"r.csv": "model,", "r.md": "## ", "r.jsonl": '{"schema"', "r.json": "{\n", "r": "{\n"}
    result = cli("bench", tiny, *QUICK, *(word for name in starts for word in ("-o", tmp_path / name)), "-o", "csv")
    assert all((tmp_path / name).read_text().startswith(start) for name, start in starts.items())
    assert result.stdout == (tmp_path / "r.csv").read_text() == cli("report", tmp_path / "r.jsonl", "-o", "csv").stdout
    lines = cli("report", tmp_path / "r.json", tmp_path / "r", "-o", "jsonl").stdout.splitlines()
    assert [json.loads(line)["schema"] for line in lines] == [1, 1]
    assert "gets the JSON record" in cli("bench", tiny, *QUICK, "-o", tmp_path / "r.pdf").stderr
    assert "two formats" in cli("bench", tiny, "-o", "md", "--json", status=2).stderr


def test_with_no_tokens_to_generate_only_a_prefill_is_timed(tiny, tmp_path):
    result = cli("bench", tiny, "-n", 0, "-p", "0,16", "-d", "0-8+8", "-r", 2, "-o", tmp_path / "r.json")
    rows = list(csv.DictReader(io.StringIO(cli("report", tmp_path / "r.json", "-o", "csv").stdout)))
    assert [(row["depth"], row["n_prompt"], row["ms_per_token"]) for row in rows] == [("0", "16", ""), ("8", "16", "")]
    assert "prefills 16 tokens of tiny" in result.stdout and "pp16 @ d8" in result.stdout
    assert "nothing to time" in refusal("bench", tiny, "-n", 0)


@pytest.mark.slow
def test_every_peer_can_time_a_prefill_alone(tiny):
    peers = ("--peer", "metal-decode", "--peer", "mlx-lm")
    record = cli_json("compare", tiny, "-n", 0, "-p", 8, "-r", 1, "-t", 1, "--rounds", 2, *peers)
    assert [(pair["phase"], bool(pair["interval"])) for pair in record["comparisons"]] == [("prefill", True)] * 2


@pytest.mark.parametrize(
    ("text", "values"),
    [("0-64+32", [0, 32, 64]), ("1-9*2,5", [1, 2, 4, 8, 5]), ("2-4", [2, 3, 4]), ("-1", [-1])],
)
def test_ranges_are_llama_benchs(text, values):
    assert parse_ranges(text) == values


@pytest.mark.parametrize("text", ["0-8*2", "1-8+0", "8-1", "0-999999999999"])
def test_a_range_without_an_end_is_refused(tiny, text):
    assert "0-2048+512" in cli("bench", tiny, "-d", text, status=2).stderr


@pytest.mark.parametrize(
    ("command", "theirs", "ours"),
    [
        ("generate", "hi -m M -s 7 --n-predict 3 -r END -no-cnv", "M hi --seed 7 --max-tokens 3 --stop END"),
        ("generate", "-hf a/b:Q4_0 -p -ngl -s -1 -ctk f16 -fa", "a/b:Q4_0 -p -ngl"),
        ("generate", "M -n5 -- -fa", "M -n5 -- -fa"),
        ("serve", "--model=M -np 2 -c 512 --jinja -fa on", "M --parallel 2 -c 512"),
        ("serve", "M -np -1 --seed -1 --seed=5 --parallel 3", "M --seed 5 --parallel 3"),
        ("bench", "-m A,B -m C --n-depth 5", "A B C --depth 5"),
        ("compare", "M -fa 0,1 --peer-args -fa", "M --flash-attention --peer-args -fa"),
    ],
)
def test_their_flags_become_ours(command, theirs, ours):
    assert translated(command, *theirs.split()) == ours.split()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-pg 16,4", "-p PP -n TG"),
        ("-ctk q4_0 -ctv q4_0", "f16 or q8_0"),
        ("-ctk q8_0", "one type"),
        ("-c 512", "-d"),
        ("-o sql", "csv"),
        ("-zz", "no option -zz"),
    ],
)
def test_what_we_lack_gets_one_line(tiny, words, said):
    (line,) = cli("bench", tiny, *words.split(), status=2).stderr.splitlines()
    assert said in line


@pytest.mark.parametrize(("layers", "is_refused"), [("99", False), ("-1", False), ("0", True), ("20", True)])
def test_on_a_gpu_only_all_layers_can_be_asked_for(monkeypatch, capsys, layers, is_refused):
    monkeypatch.setattr(apple, "has_gpu", lambda: True)
    if is_refused:
        with pytest.raises(llama_flags.FlagError, match="give -ngl 99"):
            translated("bench", "-ngl", layers)
    else:
        assert (translated("bench", "-ngl", layers), capsys.readouterr().err) == ([], "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "command"), [("llama-bench", "bench"), ("llama-completion", "generate"), ("llama-server", "serve")]
)
def test_no_short_flag_of_llama_cpp_is_read_as_another_option(tool, command):
    flags = set(re.findall(r"(?:^ *|, +)(-[a-z][a-z-]+)\b", run_tool(tool, "--help"), re.MULTILINE)) - {"-oe"}
    assert len(flags) > 10
    for flag in flags:
        try:
            assert flag not in translated(command, flag, "1")
        except llama_flags.FlagError as error:
            assert flag in error.message


def test_generation_takes_a_context_size_and_no_limit(endless):
    result = cli_json("generate", "-m", endless, "-T", "1,270", "-n", -1, "-c", 10, "--ignore-eos")
    assert result["stop"] == "context" and 8 <= len(result["tokens"]) <= 9
    assert "or give -c 0" in refusal("generate", endless, "-T", "1", "-c", 10**6)


def test_a_saved_chat_goes_on_where_it_ended(endless, tmp_path):
    import metal_decode

    messages = [{"role": "user", "content": "the dog"}, {"role": "assistant", "content": "ran"}]
    (path := tmp_path / "chat.json").write_text("\ufeff" + json.dumps(messages))
    expected = metal_decode.load(endless).chat([*messages, {"role": "user", "content": "why"}]).prompt_tokens
    assert cli_json("chat", endless, "why", "--load", path, "-n", 1)["prompt_tokens"] == expected
    path.write_text("[1]")
    assert "no list of messages" in refusal("chat", endless, "why", "--load", path)


def test_the_flags_for_the_cache_type_must_agree():
    for flags in ("-ctk q8_0 -ctv q8_0", "--cache-type q8_0 -ctk q8_0", "--cache-type=q8_0"):
        assert translated("compare", *flags.split()) == ["--cache-type", "q8_0"]
    for flags, said in (("-ctk f16 -ctv f16", "one type"), ("-fa 0", "needs flash attention")):
        with pytest.raises(llama_flags.FlagError, match=said):
            translated("compare", "--cache-type", "q8_0", *flags.split())


@pytest.mark.parametrize("flags", ["--cache-type q8_0 --cache-type f16", "-ctk q8_0 --cache-type-k f16"])
def test_a_repeated_cache_type_gets_a_warning(flags, capsys):
    assert translated("bench", *flags.split()) == []
    assert "only the last counts" in capsys.readouterr().err
