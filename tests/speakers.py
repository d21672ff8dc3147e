"""Small chat models that say a script, with a template in each family's format."""

from dataclasses import replace

import numpy as np

from tests.models import TINY, TOKENS, TYPES, scaled, write_gguf

_TOOLS = "{% if tools %}[{{ tools | tojson }}]{% endif %}"
_TURNS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments.city }}){% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}
ARGUMENTS = {"city": "São Paulo", "days": 3}
_JSON = '{"city": "São Paulo", "days": 3}'

# What a family's template holds, and how it writes a call with ARGUMENTS. A piece in CONTROLS is a control token.
FAMILIES = {
    "hermes": ("<tool_call>", ["<tool_call>", '\n{"name": "get_weather", "arguments": ', _JSON, "}\n", "</tool_call>"]),
    "qwen3.5": (
        "<tool_call><function=",
        [
            *("<tool_call>", "\n<function=get_weather>\n<parameter=city>\nSão Paulo\n</parameter>\n"),
            *("<parameter=days>\n3\n</parameter>\n</function>\n", "</tool_call>"),
        ],
    ),
    "mistral-v3": ("[TOOL_CALLS]", ["[TOOL_CALLS]", '[{"name": "get_weather", "arguments": ', _JSON, "}]"]),
    "mistral-v11": ("[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "get_weather", "[CALL_ID]", "a1b2c3d4e", "[ARGS]", _JSON]),
    "mistral-v13": ("[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "get_weather", "[ARGS]", _JSON]),
    "gemma4": (
        "<|tool_call>",
        ["<|tool_call>", "call:get_weather{city:", '<|"|>', "São Paulo", '<|"|>', ",days:3}", "<tool_call|>"],
    ),
    "granite3.1": ("<|tool_call|>", ["<tool_call>", '[{"name": "get_weather", "arguments": ', _JSON, "}]"]),
    "granite3.3": ("<|tool_call|>", ["<|tool_call|>", '[{"name": "get_weather", "arguments": ', _JSON, "}]"]),
    "llama3": ("<|start_header_id|>ipython", ['{"name": "get_weather", "parameters": ', _JSON, "}"]),
    "llama3 functions": ("<|start_header_id|><function=", ["<function=get_weather>", _JSON, "</function>"]),
    "gpt-oss": (
        "<|channel|><|message|>",
        ["<|channel|>", "commentary to=functions.get_weather ", "<|constrain|>", "json", "<|message|>", _JSON],
    ),
}
CONTROLS = [
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_call|>",
]


def template(signs="", opening=""):
    return f"{{# {signs} #}}{_TOOLS}{_TURNS}{opening}"


def write_speaker(path, says, source=None, context=1024):
    """Each piece is a token, and the end token follows the last."""
    said = [piece.replace(" ", "▁") for piece in says]
    tokens, types = (
        [*TOKENS, *said],
        TYPES + [3 if piece in CONTROLS else 4 if piece == "</think>" else 1 for piece in says],
    )
    embed, head = np.zeros((2, len(tokens), 64))
    embed[:, 0] = 1
    for step, token in enumerate([*range(len(TOKENS), len(tokens)), TOKENS.index("</s>")]):
        embed[token], head[token, step] = np.eye(64)[step + 1], 2
    tensors = {"token_embd.weight": embed, "output.weight": head + 1e-6}
    tensors |= {"blk.0.attn_output.weight": scaled("a", (64, 64), 1e-4)}
    tensors |= {"blk.0.ffn_down.weight": scaled("b", (64, 96), 1e-4)}
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    keys |= {"tokenizer.chat_template": source or template()}
    config = replace(TINY, layers=1, vocab_size=len(tokens), context_length=context)
    return write_gguf(path, config, keys=keys, tensors=tensors)
