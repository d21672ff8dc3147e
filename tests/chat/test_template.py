"""Messages become the prompt that llama.cpp or transformers would make of them."""

import ctypes
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import metal_decode
from metal_decode.chat.builtin_templates import BUILTIN_TEMPLATES
from metal_decode.chat.template import ChatTemplate
from metal_decode.errors import InputError
from tests.models import TOKENS, TYPES, write_gguf
from tests.speakers import write_speaker
from tests.support import cli, cli_json, tool
from tests.tokenizer.test_tokenizers import tokenizer_of

TURNS = "{% for m in messages %}{{ '<' + m.role + '>' + m.content + '.' }}{% endfor %}"
OPEN = "{% if add_generation_prompt %}<assistant>{% endif %}"
SYSTEM, USER, ANSWER = ({"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant"))
CALLED = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"id": "7", "function": {"name": "f", "arguments": '{"x": 1}'}}],
}
RESULT = {"role": "tool", "tool_call_id": "7", "content": "R"}


@pytest.fixture
def render(tiny):
    def text(source, *messages, **options):
        return ChatTemplate(tokenizer_of(tiny, chat_template=source), 4096).render(messages, **options).text

    return text


def llama_cpp_prompt(name, messages):
    library = next((Path(tool("llama-server")).parent.parent / "lib").glob("libllama.*"))
    pairs = (ctypes.c_char_p * (2 * len(messages)))(*(m[key].encode() for m in messages for key in ("role", "content")))
    text = ctypes.create_string_buffer(4096)
    size = ctypes.CDLL(library).llama_chat_apply_template(
        name.encode(), pairs, ctypes.c_size_t(len(messages)), True, text, 4096
    )
    assert size > 0
    return text.raw[:size].decode()


@pytest.mark.parametrize("name", BUILTIN_TEMPLATES)
@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_a_template_that_is_only_a_name_is_llama_cpps_format(render, name, system):
    messages = [*system, {"role": "user", "content": " Hi\n"}, ANSWER, USER]
    assert render(name, *messages) == llama_cpp_prompt(name, messages)


def test_the_end_of_a_named_formats_turn_stops_the_answer(tmp_path):
    path = write_speaker(tmp_path / "m.gguf", ["Yes", "<|im_", "end|>", "more"])
    assert cli_json("generate", path, "hi", "--chat", "--template", "chatml")["text"] == "Yes"


@pytest.mark.parametrize(
    ("controls", "name"),
    [
        ("<|start_header_id|> <|end_header_id|> <|eot_id|>", "llama3"),
        ("<|start_header_id|> <|end_header_id|> <|eot_id|> <|im_start|> <|im_end|>", "chatml"),
        ("<start_of_turn> <end_of_turn>", "gemma"),
        ("[INST] [/INST]", "mistral-v3"),
    ],
)
def test_a_model_with_no_template_gets_the_format_of_its_control_tokens(tiny, controls, name):
    tokens = TOKENS[:-1] + controls.split()
    types = TYPES[:-1] + [3] * len(controls.split())
    tokenizer = tokenizer_of(tiny, tokens=tokens, types=types, scores=[0.0] * len(tokens))
    assert ChatTemplate(tokenizer, 64).source == BUILTIN_TEMPLATES[name].source()


def test_a_model_with_no_template_and_no_telling_tokens_refuses_to_chat(tiny):
    with pytest.raises(InputError, match="no chat template"):
        ChatTemplate(tokenizer_of(tiny, tokens=[*TOKENS[:-1], "<other>"]), 64)


def test_a_template_may_come_from_a_file_with_variables(tiny, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ mood }}{{ 'th' if enable_thinking is false }}", "utf-16")
    variables = ("mood=a", "enable_thinking=false", "idle=1")
    result = cli(
        "generate",
        tiny,
        "x",
        "--chat",
        "--json",
        "--template",
        tmp_path / "t.jinja",
        *(f"--template-var={v}" for v in variables),
    )
    assert [TOKENS[token] for token in json.loads(result.stdout)["prompt_tokens"]] == ["<s>", "▁a", "th"]
    assert "no variable idle" in result.stderr


@pytest.mark.parametrize("content", ["m.content", "(m.content | trim)"])
@pytest.mark.parametrize("started", ["The", "The "])
def test_a_started_answer_and_the_variables_are_transformers(render, content, started):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    known = "{{ bos_token }}{{ eos_token }}{{ tools is none }}{{ documents is none }}{{ strftime_now('%%') }}"
    source, messages = known + TURNS.replace("m.content", content) + OPEN, [USER, ANSWER | {"content": started}]
    theirs = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>")
    expected = theirs.apply_chat_template(messages, chat_template=source, tokenize=False, continue_final_message=True)
    assert render(source, *messages) == expected


def test_the_headers_other_tokens_and_its_template_for_tools_are_used(tmp_path):
    keys = {"tokenizer.ggml.padding_token_id": 2, "tokenizer.ggml.unknown_token_id": 0}
    keys |= {
        "tokenizer.chat_template": "{{ pad_token }}{{ unk_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}",
    }
    template = ChatTemplate(tokenizer_of(write_gguf(tmp_path / "m.gguf", keys=keys)), 64)
    assert (template.render([USER]).text, template.render([USER], [{}]).text) == ("</s><unk>", "[{}]")


def test_a_continued_answer_keeps_its_first_space(tmp_path):
    llm = metal_decode.load(write_speaker(tmp_path / "m.gguf", [" Nile"]))
    assert (llm.chat([USER, ANSWER]).read(), llm.chat([USER]).read()) == (" Nile", "Nile")


ONLY = "{% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.role }}>{{ m.content }}.{% endfor %}"
REFUSES = "{% for m in messages[FROM:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}" + TURNS
CALLS = (
    "{% for m in messages %}{{ m.content + '|' + m.name | default('') }}"
    "{{ m.tool_calls[0].function.arguments.x if m.tool_calls }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (TURNS, [USER | {"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}], "<user>a\nb."),
        (TURNS, [SYSTEM | {"role": "developer"}, USER], "<system>S.<user>U."),
        (TURNS, [SimpleNamespace(**USER, tool_calls=None)], "<user>U."),
        (TURNS + OPEN, [USER, ANSWER | {"content": ""}], "<user>U.<assistant>"),
        (ONLY, [SYSTEM, USER, ANSWER, USER], "<user>S\nU.<assistant>A.<user>U."),
        (REFUSES.replace("FROM", "0"), [SYSTEM, SYSTEM, USER], "<user>S\nS\nU."),
        (
            REFUSES.replace("FROM", "1"),
            [SYSTEM, SYSTEM, USER, ANSWER, SYSTEM, USER],
            "<system>S\nS.<user>U.<assistant>A.<user>S\nU.",
        ),
        (TURNS, [USER, SYSTEM], "<user>U.<system>S."),
        (CALLS, [USER, CALLED, RESULT], "U||1R|f"),
        (ONLY, [USER, CALLED, RESULT], '<user>U.<assistant>{"name": "f", "arguments": {"x": 1}}.<user>R.'),
    ],
)
def test_every_message_reaches_the_prompt(render, source, messages, expected):
    assert render(source, *messages) == expected


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ([], "no chat messages"),
        ([{"role": "user"}], "lacks its role or content"),
        ([{"content": "a"}], "lacks its role or content"),
        ([USER | {"content": [{"type": "image_url", "image_url": {"url": "file:///a"}}]}], "type image_url"),
        ([USER | {"content": 3}], "type int"),
        ([CALLED | {"tool_calls": [{}]}], "no name"),
    ],
)
def test_a_bad_message_is_refused(render, messages, named):
    with pytest.raises(InputError, match=named):
        render(TURNS, *messages)


def test_a_variable_cannot_replace_the_messages(render):
    with pytest.raises(InputError, match="without messages"):
        render(TURNS, USER, variables={"messages": []})


@pytest.mark.parametrize("text", ["the  fox", " a\n私", "a<|end_of_turn|>the<|end_of_turn|> b", ""])
def test_detokenize_undoes_tokenize(tiny, text):
    llm = metal_decode.load(tiny)
    assert llm.detokenize(llm.tokenize(text), special=True) == "<s>" + text
    if "<" not in text:
        assert llm.detokenize(llm.tokenize(text)) == text
    with pytest.raises(InputError, match="outside the vocabulary"):
        llm.detokenize([-1])


EACH = "{%% for m in messages %%}%s{%% endfor %%}"
ONE_CALL = EACH % "<{{ m.role }}>{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}"
TAKES_TURNS = EACH % "{{ raise_exception('alternate') if (m.role == 'user') != (loop.index0 % 2 == 0) }}"


def test_calls_get_a_message_each_where_a_template_shows_only_one(render):
    calls = [{"id": name, "function": {"name": name}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "gf"]
    expected = "<user>U<assistant>A<assistant>f<tool>F<assistant>g<tool>G"
    assert render(ONE_CALL, USER, ANSWER | {"tool_calls": calls}, *results) == expected


def test_turns_are_made_to_alternate_where_a_template_insists(render):
    assert render(TAKES_TURNS + TURNS, ANSWER, USER, USER) == "<user>.<assistant>A.<user>U\nU."
    no_silence = EACH % "{{ raise_exception('empty') if not m.content }}"
    assert render(no_silence + TURNS, USER, ANSWER | {"content": ""}, USER) == "<user>U\nU."
    assert render(TURNS, USER, USER) == "<user>U.<user>U."


def test_a_later_developer_and_a_lone_system_message_are_not_lost(render):
    first_only = "{{ messages[0].content if messages[0].role in ['system', 'developer'] and messages[1] }}" + ONLY
    assert render(first_only, SYSTEM, SYSTEM | {"role": "developer"}, USER) == "S\nS<user>U."
    assert render(first_only, SYSTEM) == "<user>S."


def test_a_template_that_fails_only_on_these_tools_blames_them(render):
    with pytest.raises(InputError, match="messages or tools"):
        render("{{ 'a' + tools[0].size if tools }}" + TURNS, USER, tools=[{"size": 1}])


# It shows the system message only in a user's turn that comes last, and has no place for text beside a call.
LIKE_NEMO = (
    "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    "{{ raise_exception('alternate') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{{ messages[0].content if loop.last and m.role == 'user' and messages[0].role == 'system' }}"
    "{{ m.tool_calls | map(attribute='function.name') | join if m.tool_calls else m.content }}{% endfor %}"
)


def test_text_that_a_template_drops_only_in_some_chats_is_moved(render):
    said = CALLED | {"content": "T"}
    assert render(LIKE_NEMO, SYSTEM, USER) == "<user>SU"
    assert render(LIKE_NEMO, SYSTEM, USER, CALLED, RESULT) == "<user>S\nU<assistant>f<tool>R"
    assert render(LIKE_NEMO, USER, said, RESULT) == "<user>U<assistant>T<assistant>f<tool>R"
    assert render(LIKE_NEMO, USER, said, RESULT, ANSWER, USER) == "<user>U<assistant>f<tool>T\nR<assistant>A<user>U"


def test_a_message_that_a_template_drops_and_that_cannot_be_moved_is_refused(render):
    with pytest.raises(InputError, match="leaves out a message with the role narrator"):
        render(ONLY, USER, USER | {"role": "narrator"})
    with pytest.raises(InputError, match="leaves out a message with the role user"):
        render("{{ messages[-1].content }}", USER, ANSWER, USER)


@pytest.mark.parametrize("depth", [200, 980])
def test_deep_nesting_is_refused(render, depth):
    nested = []
    for _ in range(depth):
        nested = [nested]
    with pytest.raises(InputError, match=r"nested|not plain data"):
        render(TURNS, USER, variables={"x": nested})


def test_a_developer_message_is_kept_by_a_template_that_only_mentions_the_word(render):
    assert render("{# developer_note #}" + ONLY, SYSTEM | {"role": "developer"}, USER) == "<user>S\nU."


def test_a_call_that_a_template_would_drop_is_kept(render):
    if_null = EACH % "{{ m.tool_calls[0].function.name if m.content is none else m.content }}"
    assert render(if_null, USER, CALLED, RESULT) == "UfR"
    not_last = EACH % "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls and not loop.last }}"
    assert render(not_last, USER, CALLED) == 'U{"name": "f", "arguments": {"x": 1}}'
