"""The tasks `text2semantic` and `speech-lm`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graftwork import Component, hookimpl
from graftwork_text2semantic import hookspecs

if TYPE_CHECKING:
    import pluggy


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_prompts() -> list[Component]:
    module = "graftwork_text2semantic.prompts"
    return [
        Component("plain", "Speaker and text between control tokens, which are added to any model", f"{module}:PLAIN"),
        Component("inworld", "Inworld's instruction, with a row's voice_description", f"{module}:INWORLD", rank=-1),
        Component("orpheus", "Orpheus, on the SNAC codec", f"{module}:ORPHEUS"),
        Component("llasa", "Llasa, on Xcodec2", f"{module}:LLASA"),
        Component("neutts", "NeuTTS, on NeuCodec", f"{module}:NEUTTS"),
    ]


@hookimpl
def graftwork_tasks() -> list[Component]:
    return [
        Component(
            "text2semantic",
            "Text to speech through codec tokens, by a multi-codebook Llama",
            "graftwork_text2semantic.llama.task:Text2Semantic",
        ),
        Component(
            "speech-lm",
            "Teach a Hugging Face causal language model to speak",
            "graftwork_text2semantic.speech_lm.task:SpeechLM",
        ),
    ]
