"""What can be set, in training and at synthesis. The defaults are those of Matcha-TTS for LJSpeech."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

import pydantic

from graftwork import Settings, setting
from graftwork_audio.judging import JudgeOptions, VoiceSettings
from graftwork_audio.languages import Language
from graftwork_audio.lexicon import LexiconOptions
from graftwork_audio.mels import MelSettings
from graftwork_audio.teacher import TeacherSettings
from graftwork_audio.text import FrontEndKind
from graftwork_audio.vocoders import VocoderOptions

NORM_GROUPS = 8


def _size(default: int, description: str, **limits: int) -> Any:
    return setting(default, description, architecture=True, **{"ge": 1} | limits)


class MatchaSettings(TeacherSettings, VoiceSettings):
    front_end: FrontEndKind = setting(
        "phonemes",
        "How text is read: as characters of any script, as phonemes from espeak-ng, or as ipa if the texts are "
        "already phonemes.",
        architecture=True,
    )
    mel: MelSettings = setting(MelSettings(), "The mel spectrogram's settings.", architecture=True)

    encoder_width: int = _size(192, "Width of the text encoder.")
    encoder_feed_forward: int = _size(768, "Inner width of the encoder's feed-forward layers.")
    encoder_layers: int = _size(6, "The number of encoder layers.")
    encoder_heads: int = _size(2, "The number of attention heads in the encoder.")
    duration_width: int = _size(256, "Width of the duration predictor.")
    speaker_width: int = _size(64, "Width of the speaker embedding, if there are several speakers.", multiple_of=2)
    refiner_layers: int = _size(
        0,
        "The number of layers that smooth the encoder's output into frames. They make short runs learn much faster.",
        ge=0,
    )
    refiner_width: int = _size(128, "Their width.")
    pitch: bool = setting(False, "Predict pitch and voicing, and give them to the decoder.", architecture=True)
    decoder_width: int = _size(256, "Width of the flow decoder.", multiple_of=NORM_GROUPS)
    decoder_middle: int = _size(2, "The number of decoder stages between the two down and the two up stages.", ge=0)
    decoder_layers: int = _size(1, "The number of transformer layers in each decoder stage.", ge=0)
    decoder_heads: int = _size(2, "The number of attention heads in the decoder.")
    decoder_head_width: int = _size(64, "Width of each attention head in the decoder.")
    shortcut: bool = setting(
        False,
        "Add a closed-form first guess to the decoder's output. It makes short runs learn much faster.",
        architecture=True,
    )

    dropout: float = setting(
        0.1,
        "Dropout in the encoder. The prenet uses five times this value, up to 0.5, and the decoder half of it.",
        ge=0,
        lt=1,
    )
    out_size: int | None = setting(
        None, "Train the decoder on a random window of this many frames. By default it trains on whole clips.", ge=4
    )
    prior_loss: bool = setting(True, "Train on the prior loss. It is logged either way.")
    sigma_min: float = setting(1e-4, "The scale of the noise that remains at the end of the flow.", ge=0, lt=1)
    samples: int = setting(
        3, "How many validation clips each evaluation plots and synthesises into RUN/media.", ge=0, le=32
    )

    @pydantic.model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.encoder_width % self.encoder_heads or self.speaker_width % self.encoder_heads:
            raise ValueError("encoder_heads must divide both encoder_width and speaker_width")
        if self.encoder_width < 4 * self.encoder_heads:
            raise ValueError("encoder_width must be at least 4 for each of the encoder_heads")
        return self


class VoiceOptions(VocoderOptions):
    """The synthesis options that an export either builds in or stores as its defaults."""

    steps: int | None = setting(
        None,
        "The number of Euler steps. More are slower and add a little detail. By default 10, or 2 with a refiner.",
        ge=1,
        le=1000,
    )
    temperature: float = setting(0.667, "Scale of the starting noise; lower is steadier and flatter.", ge=0, le=5)
    length_scale: float = setting(1.0, "Stretches the speech: 1.2 is slower, 0.8 faster.", ge=0.1, le=5)
    pitch_shift: float = setting(
        0.0, "Shifts the pitch by this many semitones, if the model predicts pitch.", ge=-12, le=12
    )


class GraphOptions(Settings):
    precision: Literal["fp32", "int8"] = setting(
        "fp32", "The decoder's precision. int8 is smaller and faster, but less exact."
    )


class VoiceExportOptions(GraphOptions, VoiceOptions):
    language: Language | None = setting(
        None, "The language in which a voice trained on characters says digits. By default, the run's."
    )


class SherpaOptions(LexiconOptions, VoiceExportOptions):
    words: list[Annotated[str, pydantic.Field(pattern=r"^[^.,;:!?|#\n]+$")]] = setting(
        [], "More words for lexicon.txt, such as names; without punctuation."
    )


class SynthesisOptions(LexiconOptions, VoiceOptions):
    speaker: str | None = setting(None, "The speaker for rows that do not name one.")
    language: Language | None = setting(None, "The language in which numbers are read aloud. By default, the run's.")
    seed: int = setting(0, "The random seed of the starting noise.", ge=0, lt=2**32)
    batch_size: int = setting(
        16, "How many sentences to synthesise at once. It affects memory use, not the result.", ge=1
    )


class EvaluateOptions(JudgeOptions, SynthesisOptions):
    pass
