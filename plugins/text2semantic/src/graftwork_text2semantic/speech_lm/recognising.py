"""Which prompt a run has: the one that `task.prompt` names, or the one whose tokens the base model has."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import Any

import pydantic
import yaml

from graftwork import Source, UserError, component, components, first_line
from graftwork_text2semantic.prompts import PLAIN, Prompt

AUTO = "auto"
_FILES = (".json", ".yaml", ".yml")
_NUMBERED_SPEECH = re.compile(
    r"[<\[]\|?(?:s[_:]|c\d_|custom_token_|\w*(?:speech|audio|code|semantic)\w*?[_:]?|)\d+\|?[>\]]", re.IGNORECASE
)
_MIN_SPEECH_TOKENS = 128
"""Fewer numbered tokens than this may be sentinels or labels."""


def named_prompt(name: str) -> Prompt:
    """`name` is one from `graftwork list prompts`, or a file with the fields of a `Prompt`."""
    if not name.lower().endswith(_FILES):
        return component("prompt", name)
    try:
        return Prompt.model_validate(yaml.safe_load(Source(Path(name).expanduser()).text()))
    except yaml.YAMLError as error:
        raise UserError(f"it is not YAML or JSON ({first_line(error)}). Check its quotes.", place=name) from error
    except pydantic.ValidationError as error:
        causes = (
            ": ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")]) for each in error.errors()
        )
        raise UserError(f"{'; '.join(causes)}. The fields are {', '.join(Prompt.model_fields)}.", place=name) from error


def prompt_for(name: str, tokenizer: Any, base: str) -> Prompt:
    """The prompt for a base model that is not a graftwork run, with its chat template applied."""
    prompt = _recognise(tokenizer, base) if name == AUTO else named_prompt(name)
    if prompt.codec and (missing := _missing_token(prompt, tokenizer.get_vocab())):
        raise UserError(
            f"--base {base} has no token {missing}. Name the prompt that it has learned.", place=f"task.prompt={name}"
        )
    if prompt.user is None:
        return prompt
    if not tokenizer.chat_template:
        raise UserError(f"--base {base}: its tokenizer has no chat template. Use the model's own tokenizer files.")

    # Applied once, because some templates write today's date.
    def in_chat(answer: str | None) -> str | None:
        chat = [{"role": "user", "content": prompt.user}, {"role": "assistant", "content": answer}]
        return answer and str(tokenizer.apply_chat_template(chat, tokenize=False))

    templates = {"template": in_chat(prompt.template), "with_voice": in_chat(prompt.with_voice)}
    return prompt.model_copy(update=templates | {"user": None, "adds_start_token": False})


def _recognise(tokenizer: Any, base: str) -> Prompt:
    known = tokenizer.get_vocab()
    offered: dict[str, Prompt] = components("prompt")
    for prompt in offered.values():
        if not _missing_token(prompt, known):
            return prompt
    forms = Counter(re.sub(r"\d+", "N", token) for token in known if _NUMBERED_SPEECH.fullmatch(token))
    for form, count in forms.most_common(1):
        if count >= _MIN_SPEECH_TOKENS:
            raise UserError(
                f"--base {base}: it has {count:,} speech tokens such as {form}, in a layout that is none of "
                f"{', '.join(sorted(offered))}. Describe its layout in a file, and give that as "
                "task.prompt=FILE.yaml. Or teach it a new one, with task.prompt=plain."
            )
    return PLAIN


def _missing_token(prompt: Prompt, known: dict[str, int]) -> str | None:
    last = (prompt.codebooks or 1) * (prompt.codebook_size or 1) - 1
    needed = [*prompt.controls, prompt.code_token(0), prompt.code_token(last)]
    return next((token for token in needed if token not in known), None)
