"""Built-in chat templates, with the names and output of llama.cpp's `--chat-template`."""

import json
from collections.abc import Collection
from typing import NamedTuple


class Turns(NamedTuple):
    """The text of each role's turn, where `{}` stands for the message's content."""

    system: str
    user: str
    assistant: str
    generation_prompt: str
    head: str = ""  # Opens the user's turn, or the system message that shares that turn.
    trims: bool = False

    @property
    def ending(self) -> str:
        return self.assistant.partition("{}")[2].strip()

    def source(self) -> str:
        """Return the template in Jinja."""

        def turn(pattern: str) -> str:
            before, after = map(json.dumps, pattern.split("{}"))
            return f"{{{{ {before} + (m.content{' | trim' if self.trims else ''}) + {after} }}}}"

        opens = "m.role != 'assistant' and (loop.first or loop.previtem.role != 'system')"
        return (
            f"{{% for m in messages %}}{{{{ {json.dumps(self.head)} if {opens} else '' }}}}"
            f"{{% if m.role == 'system' %}}{turn(self.system)}{{% elif m.role == 'user' %}}{turn(self.user)}"
            f"{{% elif m.role == 'assistant' %}}{turn(self.assistant)}{{% endif %}}{{% endfor %}}"
            f"{{{{ {json.dumps(self.generation_prompt)} if add_generation_prompt else '' }}}}"
        )


def _uniform_turns(pattern: str, trims: bool = False) -> Turns:
    system, user, assistant = (pattern.replace("ROLE", role) for role in ("system", "user", "assistant"))
    return Turns(system, user, assistant, assistant.partition("{}")[0], trims=trims)


BUILTIN_TEMPLATES = {
    "chatml": _uniform_turns("<|im_start|>ROLE\n{}<|im_end|>\n"),
    "gemma": Turns(
        "{}\n\n",
        "{}<end_of_turn>\n",
        "<start_of_turn>model\n{}<end_of_turn>\n",
        "<start_of_turn>model\n",
        head="<start_of_turn>user\n",
        trims=True,
    ),
    "llama2": Turns("{}\n", "{} [/INST]", "{}</s>", "", head="[INST] "),
    "llama2-sys": Turns("<<SYS>>\n{}\n<</SYS>>\n\n", "{} [/INST]", "{}</s>", "", head="[INST] "),
    "llama3": _uniform_turns("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", trims=True),
    "mistral-v1": Turns("{}\n\n", "{} [/INST]", " {}</s>", "", head=" [INST] "),
    "mistral-v3": Turns("{}\n\n", "{}[/INST]", " {}</s>", "", head="[INST] "),
    "mistral-v3-tekken": Turns("{}\n\n", "{}[/INST]", "{}</s>", "", head="[INST]"),
    "mistral-v7": Turns("[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}</s>", ""),
    "mistral-v7-tekken": Turns("[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>", ""),
    "openchat": Turns(
        "{}<|end_of_turn|>",
        "GPT4 Correct User: {}<|end_of_turn|>",
        "GPT4 Correct Assistant: {}<|end_of_turn|>",
        "GPT4 Correct Assistant:",
    ),
    "phi3": _uniform_turns("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _uniform_turns("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "vicuna": Turns("{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n", "ASSISTANT:"),
    "zephyr": _uniform_turns("<|ROLE|>\n{}<|endoftext|>\n"),
}

# A model gets the first format whose control tokens it has.
# chatml and openchat come first, because fine-tunes add their tokens to another family's vocabulary.
_CONTROL_TOKENS = {
    "chatml": ("<|im_start|>", "<|im_end|>"),
    "openchat": ("<|end_of_turn|>",),
    "llama3": ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    "gemma": ("<start_of_turn>", "<end_of_turn>"),
    "phi3": ("<|user|>", "<|assistant|>", "<|end|>"),
    "mistral-v7": ("[SYSTEM_PROMPT]", "[INST]"),
    "mistral-v3": ("[INST]", "[/INST]"),
}


def inferred_name(control_texts: Collection[str], is_tekken: bool) -> str | None:
    """Infer the chat format from the control tokens, for a model that has no template."""
    name = next((name for name, texts in _CONTROL_TOKENS.items() if set(texts) <= set(control_texts)), None)
    return f"{name}-tekken" if is_tekken and f"{name}-tekken" in BUILTIN_TEMPLATES else name
