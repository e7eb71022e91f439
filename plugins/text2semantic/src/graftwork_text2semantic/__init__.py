"""The tasks `text2semantic` and `speech-lm`."""

from graftwork import Component, hookimpl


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
