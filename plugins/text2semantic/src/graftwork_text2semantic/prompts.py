"""How a speech language model lays out text and speech as tokens, and the layouts of released models."""

from __future__ import annotations

import re
from typing import Literal, Self

import pydantic

from graftwork import Settings, setting

__all__ = ["Prompt"]

_CONTROL = re.compile(r"<[^<>\s]+>")
_SPEECH = re.compile(rf"({_CONTROL.pattern})\{{speech\}}({_CONTROL.pattern})")


class Prompt(Settings):
    template: str = setting(
        ..., "A whole example, with {text}, and with {speech} between the tokens that start and end it."
    )
    with_voice: str | None = setting(None, "The template for an example with a {voice}, if the model takes one.")
    voice: Literal["speaker", "description"] = setting("speaker", "Which of a row's fields {voice} is.")
    user: str | None = setting(
        None, "For a model that uses its chat template: the user's message. `template` is then the assistant's."
    )
    adds_start_token: bool = setting(True, "Whether the tokenizer puts its own start token first.")
    text: Literal["words", "written", "espeak"] = setting(
        "written",
        "How the text is given: written leaves it unchanged, words spells out numbers, and espeak gives phonemes "
        "with stress and punctuation.",
    )
    code: str = setting("<|s_{}|>", "A speech token. Code c of codebook k has the number first_code + k × size + c.")
    first_code: int = setting(0, "The number of the first speech token.", ge=0)
    codec: str | None = setting(None, "The codec that the model has learned. Without one, missing tokens are added.")
    codebooks: int | None = setting(None, "The number of codes in a frame. Required with a codec.", ge=1)
    codebook_size: int | None = setting(None, "The number of codes in a codebook. Required with a codec.", ge=2)
    learns_prompt: bool = setting(False, "Whether the loss covers every token, or begins where the speech does.")
    drops_repeats: bool = setting(False, "Leave out a frame whose first code is that of the frame before.")
    sampling: dict[Literal["temperature", "top_p", "repetition_penalty"], pydantic.PositiveFloat] = setting(
        {}, "Defaults for `predict`."
    )

    @pydantic.model_validator(mode="after")
    def _is_complete(self) -> Self:
        for template in filter(None, (self.template, self.with_voice)):
            before, _, _ = template.partition("{speech}")
            if not _SPEECH.search(template) or "{text}" not in f"{self.user}{before}":
                raise ValueError("a template needs {text}, and after it {speech} between two tokens such as <|start|>")
        if self.code.count("{}") != 1:
            raise ValueError("code needs {} in place of the number, as in <|s_{}|>")
        if self.codec and not (self.codebooks and self.codebook_size):
            raise ValueError("a codec needs codebooks and codebook_size as well")
        return self

    @property
    def controls(self) -> list[str]:
        """The tokens of the templates, each once."""
        templates = (self.user, self.template, self.with_voice)
        return list(dict.fromkeys(_CONTROL.findall("".join(filter(None, templates)))))

    @property
    def start_and_end(self) -> tuple[str, str]:
        start, end = _SPEECH.findall(self.template)[0]
        return start, end

    def code_token(self, number: int) -> str:
        return self.code.replace("{}", str(self.first_code + number))


_TEXT = "<|text_prompt_start|>{text}<|text_prompt_end|>"
_VOICE = "<|voice_description_start|>{voice}<|voice_description_end|>"
_SAID = "<|speech_start|>{speech}<|speech_end|>"

PLAIN = Prompt(template=_TEXT + _SAID, with_voice=_VOICE + _TEXT + _SAID, text="words")

INWORLD = Prompt(
    template=f"Convert the text to speech:{_TEXT}\n{_SAID}",
    with_voice=f"Given the following voice description {_VOICE} convert the text to speech:{_TEXT}\n{_SAID}",
    voice="description",
    text="words",
)

# Custom token n has the id 128256 + n. From 1 to 6, they start and end the speech, the human's turn and the model's.
_ORPHEUS = (
    "<custom_token_3><|begin_of_text|>{text}<|eot_id|><custom_token_4>"
    "<custom_token_5><custom_token_1>{speech}<custom_token_2><custom_token_6>"
)
ORPHEUS = Prompt(
    template=_ORPHEUS,
    with_voice=_ORPHEUS.replace("{text}", "{voice}: {text}"),
    adds_start_token=False,
    code="<custom_token_{}>",
    first_code=10,
    codec="snac",
    codebooks=7,
    codebook_size=4096,
    learns_prompt=True,
    drops_repeats=True,
    sampling={"temperature": 0.6, "top_p": 0.95, "repetition_penalty": 1.1},
)

LLASA = Prompt(
    user="Convert the text to speech:<|TEXT_UNDERSTANDING_START|>{text}<|TEXT_UNDERSTANDING_END|>",
    template="<|SPEECH_GENERATION_START|>{speech}<|SPEECH_GENERATION_END|>",
    codec="xcodec2",
    codebooks=1,
    codebook_size=65536,
)

NEUTTS = Prompt(
    template="user: Convert the text to speech:<|TEXT_PROMPT_START|>{text}<|TEXT_PROMPT_END|>\n"
    "assistant:<|SPEECH_GENERATION_START|>{speech}<|SPEECH_GENERATION_END|>",
    text="espeak",
    code="<|speech_{}|>",
    codec="neucodec",
    codebooks=1,
    codebook_size=65536,
)
