"""Ollama's manifests-v2 layout, and what a Modelfile adds to a chat."""

import hashlib
import json

import pytest

import metal_decode
from tests.speakers import write_speaker
from tests.support import cli, cli_json

USER = {"role": "user", "content": "u"}
ALPACA = "{{ if .System }}{{ .System }}\n{{ end -}}\n### Ask: {{ .Prompt }} ### Reply: {{ .Response }}|"


@pytest.fixture
def create(tmp_path, monkeypatch):
    """Put a model that says "one two" into a store as `made`, with these further layers."""
    (store := tmp_path / "store").joinpath("blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(store))

    def blob(content):
        data = (
            content
            if isinstance(content, bytes)
            else (content if isinstance(content, str) else json.dumps(content)).encode()
        )
        (store / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}").write_bytes(data)
        return f"sha256:{hashlib.sha256(data).hexdigest()}"

    def make(listed=False, **layers):
        layers["model"] = write_speaker(tmp_path / "m.gguf", ["one", " two"]).read_bytes()
        kinds = {f"application/vnd.ollama.image.{kind}": blob(content) for kind, content in layers.items()}
        digest = blob({"layers": [{"mediaType": kind, "digest": digest} for kind, digest in kinds.items()]})
        if listed:
            runners = {"mlx": blob({"layers": []}), "llamacpp": digest}
            digest = blob({"manifests": [{"runner": runner, "digest": child} for runner, child in runners.items()]})
        (link := store / "manifests-v2/ollama.com/library/made/latest").parent.mkdir(parents=True)
        link.symlink_to(f"../../../../blobs/{digest.replace(':', '-')}")
        return metal_decode.load("made")

    return make


def prompt(llm, *messages):
    return llm.detokenize(llm.chat(messages).prompt_tokens)


@pytest.mark.parametrize("listed", [False, True])
def test_a_model_in_manifests_v2_runs_and_is_listed(create, listed):
    assert create(listed).chat([USER]).read() == "one two"
    assert "made:latest" in [each["name"] for each in cli_json("models", "list")]


def test_the_system_prompt_messages_and_stops_are_applied_and_other_parameters_are_named(create):
    opening = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    llm = create(system="french", messages=opening, params={"stop": [" two"], "temperature": 1})
    assert prompt(llm, USER) == "system:french;user:q;assistant:a;user:u;assistant:"
    assert prompt(llm, {"role": "system", "content": "own"}, USER).startswith("system:own;user:q;")
    assert llm.chat([USER]).read() == "one"
    assert "Modelfile's temperature" in cli("inspect", "made").stderr


def test_a_template_with_text_of_its_own_runs_once_for_each_exchange(create):
    llm, answer = create(template=ALPACA, system="s"), {"role": "assistant", "content": "a"}
    assert prompt(llm, USER, answer, USER) == "s\n### Ask: u ### Reply: a|### Ask: u ### Reply: "
    assert prompt(llm, USER, answer) == "s\n### Ask: u ### Reply: a"


def test_a_template_that_adds_no_text_leaves_the_ggufs_in_place(create):
    source = "{{ if .Tools }}Call these.{{ end }}{{ range .Messages }}{{ .Role }}:{{ .Content }};{{ end }}assistant:"
    assert prompt(create(template=source), USER) == "user:u;assistant:"


def test_a_template_with_text_that_we_cannot_place_refuses_a_chat_and_not_a_prompt(create):
    llm = create(template="{{ range .Messages }}Be brief. {{ novel .Content }}{{ end }}")
    with pytest.raises(metal_decode.InputError, match=r"Modelfile.*Be brief"):
        llm.chat([USER])
    assert llm.generate("u").read() == "one two"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ if or .System .Tools }}French. {{ .System }}{{ end }}{{ .Prompt }}", "French. su"),
        (
            "{{ if .Tools }}{{ json .Tools }}{{ else if not .Suffix }}French. {{ end }}{{ .System }}{{ .Prompt }}",
            "French. su",
        ),
        ('{{ "In French. " }}{{ .System }}{{ .Prompt }}', "In French. su"),
        (
            "{{- range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
            '{{ if ne .Role "system" }}Q{{ end }}{{ printf "[%s]" $m.Content }}{{ if $last }}A{{ end }}{{ end }}',
            "[s]Q[u]A",
        ),
        ("{{ .Prompt }}", "system:s;user:u;assistant:"),
    ],
)
def test_gos_conditions_loops_and_strings_are_translated(create, source, expected):
    assert prompt(create(template=source, system="s"), USER) == expected
