"""`compare --server`: the client's clock, the requests, what is known about a peer, and peers that fail."""

import asyncio
import json
import shlex
import sys
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from metal_decode import hub
from metal_decode.bench import host
from metal_decode.bench.servers import client, inspection, launch, target
from metal_decode.bench.servers.workload import Load, ServedWorkload
from metal_decode.bench.speculative import dataset
from metal_decode.errors import InputError
from metal_decode.results import stats, storage
from metal_decode.results.record import Request
from metal_decode.results.render import render
from tests import records
from tests.support import assert_ended, cli, cli_json, refusal, tool, validate, warning_codes

MOCK = shlex.join([sys.executable, str(Path(__file__).with_name("mock_server.py")), "--port", "{port}"])
SMALL = ("-n", 4, "-r", 1, "-t", 1, "--rounds", 2)
BOTH_MODES = ("--mode", "chat", "--mode", "agent", "-p", 8)
KEY = "sk-Zx81secret"


@pytest.fixture(scope="module")
def workload(smollm2):
    checkpoint = hub.open_checkpoint(smollm2)
    load = Load(modes=("chat", "agent"), concurrency=(1, 3), max_tokens=8, requests=2, shared_tokens=300)
    return ServedWorkload(checkpoint, load, dataset.prepare(checkpoint, None, ("auto",)))


@contextmanager
def mock(options="", timeout_s=20, model=Path("model.gguf"), names=()):
    (spec,) = target.parse([f"{MOCK} {options}"], None)
    settings = launch.Launch(model=model, threads=2, timeout_s=timeout_s, model_names=names)
    with launch.running(spec, settings) as server:
        server.describe = lambda: asyncio.run(inspection.describe(spec, server, settings))
        yield server


def ask(server, work, *arguments):
    async def run():
        async with server.client() as connected:
            return await work(connected, *arguments)

    return asyncio.run(run())


def timed(server, workload, mode="chat", concurrency=1, number=0):
    return records.record(ask(server, workload.measure, server.describe(), mode, concurrency, number)).arms[0]


@pytest.mark.slow
@pytest.mark.parametrize("usage", ["", "--no-usage"])
def test_the_clock_runs_from_the_first_content_and_counts_tokens_and_not_chunks(workload, usage):
    """The role chunk comes at once, and the end 0.2 s late. Two chunks of four tokens are 0.1 s apart."""
    with mock(f"--first-s 0.2 --chunk-s 0.1 --per-chunk 4 {usage}") as server:
        arm = timed(server, workload)
    assert [(request.tokens, request.timed_tokens) for request in arm.requests] == [(8, 4)] * 2
    assert arm.first_token_ms >= 200
    assert arm.ms_per_token == pytest.approx(sum(arm.samples_ns) / 8e6)
    assert arm.samples_ns == [request.longest_gap_ns for request in arm.requests]
    assert ("token counts" in arm.unchecked) == bool(usage)


@pytest.mark.parametrize(
    ("finish", "reported", "expected"), [("stop", 4, 3), ("stop", 3, 3), ("length", 4, 4), ("length", 900, 3)]
)
def test_an_end_token_and_an_impossible_count_are_not_timed(workload, finish, reported, expected):
    pieces = [(10, " one"), (20, " two"), (30, " three")]
    request = workload._request(0, client.Reply(0, pieces, "", finish, client.Usage(completion_tokens=reported)), 0)
    assert (request.tokens, request.timed_tokens) == (expected, expected - 1)


@pytest.mark.slow
def test_cold_prompts_share_no_start_and_an_agents_turns_extend_the_last(workload, smollm2, tmp_path):
    with mock(f"--folder {tmp_path}") as server:
        arms = [timed(server, workload, *setting, number) for number in (0, 1) for setting in workload.load.settings]
    bodies = [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()[1:]]
    assert {(body["temperature"], body["max_tokens"]) for body in bodies} == {(0, 8)}
    conversations = [body["messages"] for body in bodies]
    cold = [messages for messages in conversations if len(messages) == 2]
    assert len(cold) == 2 * (2 + 6 + 1 + 1)
    assert all(len({messages[i]["content"][:7] for messages in cold}) == len(cold) for i in (0, 1))
    assert all(messages[:-2] in conversations for messages in conversations if len(messages) > 2)
    assert len({json.dumps(messages) for messages in conversations}) == len(conversations)
    assert [request.turn for request in arms[3].requests] == [0, 1, 2, 1, 2, 1, 2]
    assert arms[3].cached_first_token_ms and arms[1].cached_first_token_ms is None
    assert_ended(tmp_path / "pids", 0.3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (True, True, True)),
        ("--varies always", (False, False, None)),
        ("--varies cached", (True, False, True)),
        ("--varies concurrent --first-s 0.03", (True, True, False)),
        ("--fault 429 --first-s 0.03", (True, True, None)),
    ],
)
def test_each_way_to_change_a_greedy_text_is_told_apart(workload, options, expected):
    with mock(options) as server:
        same_text, error = ask(server, workload.reproducibility)
    found = tuple(asdict(same_text).values())
    assert bool(error) == ("429" in options)
    assert found[: 2 if "always" in options else 3] == expected[: 2 if "always" in options else 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("hang", "took over 2 s; if it is only slow"),
        ("die", r"exited with status 3 \(GGML_ASSERT failed\)"),
        ("500", r"status 500 \(out of luck"),
        ("event", r"sent an error \(out of memory\)"),
        ("cut", "ended in the middle of an answer"),
        ("endless", "far more text than max_tokens"),
        ("whole", "each came in one piece"),
    ],
)
def test_a_failing_server_is_named_with_its_cause_and_is_ended(workload, tmp_path, fault, message):
    options = f"--fault {fault} --folder {tmp_path}"
    with pytest.raises(client.ServerError, match=message), mock(options, 2 if fault == "hang" else 20) as server:
        timed(server, workload)
    assert_ended(tmp_path / "pids", 0.3)


@pytest.mark.slow
def test_a_server_with_several_models_is_asked_for_the_chosen_one():
    with pytest.raises(client.ServerError, match=r"other models \(a, b\); give one"), mock("--ids a,b"):
        pass
    with mock("--ids a,b:latest", names=["b"]) as server:
        assert server.model == "b:latest"
    with mock("--ids=org/other -m org/wanted") as server:
        assert (server.model, server.describe().other_file) == ("org/wanted", "wanted")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "is_known", "other_file", "threads"),
    [
        ("-m {model} -t {threads}", True, None, 2),
        ("-m MODEL -t 1", True, None, 1),
        ("", False, None, 0),
        ("-m other.gguf", True, "other.gguf", 0),
        ("-m {model} --ids other.gguf", True, "other.gguf", 0),
    ],
)
def test_the_file_and_threads_are_known_only_from_evidence(tiny, options, is_known, other_file, threads):
    with mock(options.replace("MODEL", str(tiny)), model=tiny) as server:
        arm = server.describe()
    assert ("file" in arm.checked, arm.other_file, arm.threads) == (is_known, other_file, threads)
    assert {"device", "KV cache type", "instruction sets"} <= set(arm.unchecked)


_LOG = "system_info: n_threads = 8 (n_threads_batch = 8) / 10 | MTL : EMBED_LIBRARY = 1 | CPU : NEON = 1\n"
_ON_GPU = "load_tensors: offloaded {}/33 layers to GPU\n CPU_Mapped model buffer size\n MTL0_Mapped model buffer size"


@pytest.mark.parametrize(
    ("log", "device", "partly"),
    [
        (_ON_GPU.format(33), "gpu", False),
        (_ON_GPU.format(20), "gpu", True),
        (_ON_GPU.format(33) + "\nllama_kv_cache:  CPU KV buffer size = 9 MiB", "gpu", True),
        ("offloaded 33/33 layers to GPU\n CPU_REPACK model buffer size", "cpu", False),
    ],
)
def test_llama_servers_device_comes_from_its_buffers(log, device, partly):
    arm = inspection._with_llama_cpp_log(records.arm([1]), _LOG + log, 8)
    assert (arm.device, arm.partly_on_cpu) == (device, partly)


@pytest.mark.parametrize(
    "value",
    [
        f"{MOCK} --api-key {KEY}",
        f"{MOCK} --api_key={KEY} --tokenizer t",
        f"env LLAMA_API_KEY={KEY} {MOCK}",
        f"sh -c 'server --port {{port}} --api-key \"{KEY}\"'",
        f"http://user:{KEY}@127.0.0.1:9/v1",
        f"{KEY}@localhost:9",
        f"sh -c 'cd x;API_KEY={KEY}; export API_KEY; server {{port}}'",
        f"{MOCK} --api-key {KEY} {KEY[::-1]} --no-auth -t 2",
        f'{MOCK} --config \'{{"api_key": "{KEY}"}}\' --model-url https://u:{KEY[::-1]}@host/m',
        f"env --api-key {KEY} {MOCK}",
    ],
)
def test_a_key_is_used_and_never_shown(value):
    (parsed,) = target.parse([value], None)
    assert parsed.key == KEY and KEY[::-1] not in parsed.shown + parsed.label and "-t" not in parsed.secrets
    assert KEY not in parsed.shown + parsed.label + parsed.describe(Exception(f"{'x' * 395}{KEY} is bad; go"))
    assert KEY[:4] not in parsed.describe(Exception(f"{'x' * 395}{KEY} is bad; go"))


@pytest.mark.parametrize("text", ["localhost:81", "http://localhost:81/", "http://localhost:81/v1/chat/completions"])
def test_a_url_is_taken_as_people_write_it(text):
    assert target.parse([text], None)[0].shown == "http://localhost:81/v1/"


def test_placeholders_are_filled_after_splitting_and_commands_are_told_apart():
    plain, drafting = target.parse(
        [f"{MOCK} -m {{model}}", f"{MOCK} -m {{model}} -md /a/b.gguf --x '{{\"k\":1}}'"], None
    )
    argv = drafting.argv(Path("/my {port} models/a; b.gguf"), 81, 2)
    assert argv[3:] == ["81", "-m", "/my {port} models/a; b.gguf", "-md", "/a/b.gguf", "--x", '{"k":1}']
    assert (plain.label, drafting.label) == ("mock_server.py", 'mock_server.py with -md b.gguf --x {"k":1}')


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (f"server --api-key {KEY}", "has no {port}"),
        (f"server {{port}} --api-key '{KEY}", "check its quotes"),
        ("no-such-server {port}", "was not found"),
        (f"KEY={KEY} server {{port}}", "no shell runs"),
        (f"http://u:{KEY}@host:port/v1", "URL is not valid"),
    ],
)
def test_a_bad_server_is_refused_without_its_key(value, message):
    with pytest.raises(InputError) as error:
        target.parse([value], None)
    assert message in str(error.value) and KEY not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mode", "agent"], "add --server"),
        (["--server", MOCK, "--peer", "mlx-lm"], "--peer cannot be used with --server"),
        (["--server", MOCK, "--mode", "sync"], "--mode sync cannot be used"),
        (["--server", MOCK, "-n", "8,16"], "-n takes one number"),
        (["--server", MOCK, "--concurrency", "0"], "from 1 to 64"),
    ],
)
def test_options_that_do_not_fit_a_server_are_refused(tiny, options, message):
    assert message in refusal("compare", tiny, *options)


def served(first_ms, token_ms, engine="metal-decode", prompt=100, cached=0, tokens=11, **changes):
    """Two rounds of two simultaneous requests, of 11 tokens each."""
    counts = {
        "tokens": tokens,
        "timed_tokens": 10,
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "longest_gap_ns": 5,
    }
    requests = [Request(turn=0, start_ns=0, first_token_ns=(first_ms + i) * 10**6, **counts) for i in (0, 0, 2, 2)]
    samples = {"samples_ns": [token_ms * 10**7] * 4, "rounds": [0, 0, 1, 1], "requests": requests}
    return replace(records.arm([1], engine, **changes), mode="chat", concurrency=2, n_gen=11, **samples)


def test_a_served_arms_figures_and_speedups_follow_from_its_requests(tmp_path):
    record = records.record(served(99, 10), served(299, 20, "peer"))
    ours = record.arms[0]
    assert (ours.first_token_ms, ours.ms_per_token, ours.gb_per_s) == (100, pytest.approx(10), None)
    assert ours.total_tokens_per_s == pytest.approx(22 / 0.2)
    assert {c.phase: c.speedup for c in record.comparisons} == pytest.approx(
        {"decode": 2, "prefill": 3, "throughput": 2.5}
    )
    assert stats.figure(ours, "prefill")[0].value == pytest.approx(100)
    (path := tmp_path / "record.json").write_text(storage.to_json(record))
    assert storage.load([path])[0].comparisons == record.comparisons
    assert "at 100.0 against 300.0 ms to the first token" in render([record], "md")
    path.write_text(path.read_text().replace('"timed_tokens": 10', '"timed_tokens": 0'))
    assert "is damaged" in refusal("report", path)


@pytest.mark.parametrize(
    ("changes", "invalid"),
    [
        ({"device": "unknown", "cache_type": "unknown", "threads": 0, "unchecked": ["threads", "device"]}, set()),
        ({"prompt": 104, "cached": 3}, set()),
        ({"prompt": 130}, {"prefill", "throughput"}),
        ({"cached": 90}, {"prefill", "throughput"}),
        ({"tokens": 20}, {"throughput"}),
        ({"device": "unknown", "threads": 1}, "all"),
        ({"unchecked": ["file"]}, "all"),
        ({"url": "http://127.0.0.1:1/v1/"}, "all"),
        ({"failure": "it died"}, "all"),
    ],
)
def test_a_server_gets_a_verdict_unless_the_pair_is_known_to_be_unfair(changes, invalid):
    on_cpu = {"device": "cpu", "threads": 2}
    record = records.record(served(99, 10, **on_cpu), served(299, 20, "peer", **on_cpu | changes))
    expected = {"decode", "prefill", "throughput"} if invalid == "all" else invalid
    assert {pair.phase for pair in record.comparisons if pair.verdict == "invalid"} == expected


@pytest.mark.slow
def test_a_failing_peer_costs_only_its_own_arm_and_no_key_is_kept(smollm2, tmp_path, native):
    good = f"{MOCK} -m {{model}} -t {{threads}} --api-key {KEY}"
    late = f"{good} --fault long --from-start 3 --folder {tmp_path}"  # It fails on the agent's turns in round 2.
    with mock(f"--api-key {KEY}2") as running:
        url = f"{running.endpoint.url}?token={KEY}3"
        servers = [word for value in (good, late, f"{good} --fault die", url) for word in ("--server", value)]
        result = cli(
            "compare", smollm2, *servers, *SMALL, *BOTH_MODES, "--api-key", f"{KEY}2", "-o", tmp_path / "r.json"
        )
    text = (tmp_path / "r.json").read_text()
    assert KEY not in text + result.output and str(tmp_path) not in text
    validate(record := json.loads(text))
    assert [arm["rounds"] for arm in record["arms"]] == [[0, 1], [0, 0, 1, 1]] * 2 + [
        [0, 1],
        [0, 0],
        [0, 1],
        [0, 0, 1, 1],
    ]
    assert record["arms"][0]["reproducible"] == {"repeated": True, "cached": True, "concurrent": True}
    assert record["arms"][0]["checks"] and record["arms"][0]["requests"][0]["cached_tokens"] < 8
    reasons = [pair["reason"] for pair in record["comparisons"] if pair["phase"] == "decode"]
    assert reasons[:3] == [None] * 3 and "failed before the last round" in reasons[3] and "did not start" in reasons[4]
    assert record["arms"][0]["draft"] == "auto" and "peer_args" in warning_codes(record)
    assert sum(warning["code"] == "peer_failed" for warning in record["warnings"]) == 2
    assert_ended(tmp_path / "pids", 0.3)
    assert "nothing listens at 127.0.0.1" in refusal("compare", smollm2, "--server", url)
    for suffix in ("md", "csv", "html"):
        cli("report", tmp_path / "r.json", "-o", tmp_path / f"r.{suffix}")


@pytest.mark.slow
def test_llama_server_is_inspected_and_its_prefix_cache_is_used_only_in_later_turns(smollm2, native):
    command = f"{tool('llama-server')} -m {{model}} --port {{port}} -t {{threads}} -c 2048 -ctk q8_0 -fa on"
    record = cli_json("compare", smollm2, "--server", command, "--mode", "agent", "-p", 100, *SMALL[:-1], 1)
    ours, peer = record["arms"]
    assert (peer["device"], peer["threads"], peer["cache_type"], peer["unchecked"]) == ("cpu", 1, "q8_0/f16", [])
    assert set(peer["missing_instructions"]) <= set(host.vector_instructions())
    assert ours["requests"][0]["prompt_tokens"] == peer["requests"][0]["prompt_tokens"] > 196
    for cold, warm in (arm["requests"] for arm in (ours, peer)):
        assert cold["cached_tokens"] < 8 and warm["cached_tokens"] >= cold["prompt_tokens"]
    assert all("cache type differs" in pair["reason"] for pair in record["comparisons"])
    assert "peer_failed" not in warning_codes(record)
