"""In a chat, only the template's own control tokens are parsed."""

import json

import pytest
from gguf import TokenType

import metal_decode
from metal_decode.chat.template import ChatTemplate
from tests.models import TOKENS, TYPES
from tests.speakers import template, write_speaker
from tests.support import cli_json
from tests.tokenizer.test_tokenizers import tokenizer_of

END = "<|end_of_turn|>"
END_ID = TOKENS.index(END)
USER = {"role": "user", "content": "the dog"}
SHOWS_ALL = "{{ messages | tojson }}{{ tools }}{{ documents | tojson(ensure_ascii=true) }}" + END
CALL = {"function": {"name": "f", "arguments": '{"\\u003c|end_of_turn|>": 1}'}}


@pytest.mark.parametrize("kind", [TokenType.CONTROL, TokenType.USER_DEFINED])
@pytest.mark.parametrize(
    "given",
    [
        *({"messages": [{"role": role, "content": f"a{END}b"}, USER]} for role in ("system", "assistant", "tool")),
        {"messages": [USER | {"name": END}]},
        {"messages": [USER, {"role": "assistant", "tool_calls": [CALL]}]},
        {"messages": [USER], "tools": [{"description": END}]},
        {"messages": [USER], "variables": {"documents": [END]}},
    ],
)
def test_a_spelled_control_token_is_text_wherever_it_is_given(tiny, given, kind):
    chat = ChatTemplate(tokenizer_of(tiny, chat_template=SHOWS_ALL, types=[*TYPES[:-1], kind]), 4096)
    prompt, parsed = chat.render(**given), chat.render(**given, parse_special=True)
    assert (prompt.text, parsed.tokens.count(END_ID)) == (parsed.text, 2)
    assert prompt.tokens == [*tokenizer_of(tiny).encode(prompt.text.removesuffix(END), special=False), END_ID]


@pytest.mark.parametrize(
    ("shown", "texts"),
    [
        ("m.content", ["<|end_of", "_turn|>"]),
        ("m.content | trim", ["< ", "|end_of_turn|>"]),
        ("m.content.replace('/think', '')", ["<|end/think_of_turn|>"]),
    ],
)
def test_a_template_cannot_be_made_to_assemble_a_control_token(tiny, shown, texts):
    source = f"{{% for m in messages %}}{{{{ {shown} }}}}{{% endfor %}}"
    prompt = ChatTemplate(tokenizer_of(tiny, chat_template=source), 64).render([USER | {"content": t} for t in texts])
    assert (prompt.text, END_ID in prompt.tokens) == (END, False)


@pytest.mark.parametrize("text", ["the dog", "a <b> c <", "<|end_of", " th"])
def test_an_ordinary_chat_has_the_ids_of_its_whole_text(tiny, text):
    source = "{% for m in messages %}{{ '<|end_of' + '_turn|>th' + m.content }}e{{ eos_token }}{% endfor %}"
    tokenizer = tokenizer_of(tiny, chat_template=source)
    assert ChatTemplate(tokenizer, 64).render([USER | {"content": text}]).tokens == tokenizer.encode(
        f"{END}th{text}e</s>"
    )


def test_parsing_can_be_turned_on_and_a_raw_prompt_is_always_parsed(endless):
    llm, messages = metal_decode.load(endless), [USER | {"content": END}]
    prompts = [
        llm.chat(messages).prompt_tokens,
        llm.chat(messages, parse_special=True).prompt_tokens,
        *(
            cli_json("generate", endless, END, "-n", 1, *options)["prompt_tokens"]
            for options in (["--chat"], ["--chat", "--parse-special"], [])
        ),
    ]
    assert [prompt.count(END_ID) for prompt in prompts] == [1, 2, 1, 2, 1]


def test_the_models_own_reasoning_keeps_its_tags_only_in_its_messages(tmp_path):
    llm = metal_decode.load(
        write_speaker(tmp_path / "m.gguf", ["[THINK]", "hm", "[/THINK]", "ok"], template("[/THINK]"))
    )
    answer = llm.chat([USER]).read()
    for role, count in (("assistant", 1), ("user", 0)):
        assert llm.chat([USER, {"role": role, "content": answer}, USER]).prompt_tokens.count(len(TOKENS)) == count


@pytest.mark.parametrize("text", ["<|tool_call>", "<tool_response|>"])
def test_gemma_4s_user_defined_delimiters_are_text_too(tiny, text):
    changes = {"tokens": [*TOKENS[:-1], text], "types": [*TYPES[:-1], TokenType.USER_DEFINED]}
    chat = ChatTemplate(tokenizer_of(tiny, chat_template="{{ messages[0].content }}" + text, **changes), 64)
    assert chat.render([USER | {"content": text}]).tokens.count(END_ID) == 1


def test_earlier_calls_are_a_list_after_the_formats_control_token_and_their_arguments_stay_text(tiny):
    """Granite's template shows no tool calls. Here the end of a turn stands in for its tag."""
    chat = ChatTemplate(tokenizer_of(tiny, chat_template="{% for m in messages %}{{ m.content }};{% endfor %}"), 4096)
    function = {"name": "f", "arguments": {"a": END}}
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": function}] * 2}
    prompt = chat.render([USER, calling, {"role": "tool", "content": "b"}], call_list_tag=END)
    assert prompt.text == f"{USER['content']};{END}{json.dumps([function] * 2)};b;"
    assert prompt.tokens.count(END_ID) == 1
