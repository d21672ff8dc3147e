"""The chat formats that a name stands for, as llama.cpp's `--chat-template` writes them."""

import json
from collections.abc import Collection
from typing import NamedTuple


class Turns(NamedTuple):
    """`{}` is a message's content."""

    system: str
    user: str
    assistant: str
    opener: str  # Of the answer.
    head: str = ""  # It opens the user's turn, or the system message that shares that turn.
    trims: bool = False

    @property
    def ending(self) -> str:
        return self.assistant.partition("{}")[2].strip()

    def source(self) -> str:
        """In Jinja."""

        def turn(form: str) -> str:
            before, after = map(json.dumps, form.split("{}"))
            return f"{{{{ {before} + (m.content{' | trim' * self.trims}) + {after} }}}}"

        opens = "m.role != 'assistant' and (loop.first or loop.previtem.role != 'system')"
        return (
            f"{{% for m in messages %}}{{{{ {json.dumps(self.head)} if {opens} else '' }}}}"
            f"{{% if m.role == 'system' %}}{turn(self.system)}{{% elif m.role == 'user' %}}{turn(self.user)}"
            f"{{% elif m.role == 'assistant' %}}{turn(self.assistant)}{{% endif %}}{{% endfor %}}"
            f"{{{{ {json.dumps(self.opener)} if add_generation_prompt else '' }}}}"
        )


def _alike(form: str, trims: bool = False) -> Turns:
    system, user, assistant = (form.replace("ROLE", role) for role in ("system", "user", "assistant"))
    return Turns(system, user, assistant, assistant.partition("{}")[0], trims=trims)


NAMED = {
    "chatml": _alike("<|im_start|>ROLE\n{}<|im_end|>\n"),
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
    "llama3": _alike("<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>", trims=True),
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
    "phi3": _alike("<|ROLE|>\n{}<|end|>\n"),
    "phi4": _alike("<|im_start|>ROLE<|im_sep|>{}<|im_end|>"),
    "vicuna": Turns("{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n", "ASSISTANT:"),
    "zephyr": _alike("<|ROLE|>\n{}<|endoftext|>\n"),
}

# The first format whose control tokens a vocabulary has is the model's. Fine-tunes add the first two to other formats.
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
    """The chat format of a model that has no template, if its control tokens tell."""
    name = next((name for name, texts in _CONTROL_TOKENS.items() if set(texts) <= set(control_texts)), None)
    return f"{name}-tekken" if is_tekken and f"{name}-tekken" in NAMED else name
