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
        "phonemes", "characters: any script. phonemes: by espeak-ng. ipa: the texts are phonemes.", architecture=True
    )
    mel: MelSettings = setting(MelSettings(), "The spectrogram.", architecture=True)

    encoder_width: int = _size(192, "Width of the text encoder.")
    encoder_feed_forward: int = _size(768, "Inner width of its feed-forward layers.")
    encoder_layers: int = _size(6, "Its layers.")
    encoder_heads: int = _size(2, "Its attention heads.")
    duration_width: int = _size(256, "Width of the duration predictor.")
    speaker_width: int = _size(64, "Width of a speaker's vector, where there are several speakers.", multiple_of=2)
    refiner_layers: int = _size(0, "Layers that smooth the tokens' means into frames; far faster in short runs.", ge=0)
    refiner_width: int = _size(128, "Their width.")
    pitch: bool = setting(False, "Predict pitch and voicing, and give them to the decoder.", architecture=True)
    decoder_width: int = _size(256, "Width of the flow decoder.", multiple_of=NORM_GROUPS)
    decoder_middle: int = _size(2, "Its stages between the two down and the two up.", ge=0)
    decoder_layers: int = _size(1, "Transformer layers in each stage.", ge=0)
    decoder_heads: int = _size(2, "Their attention heads.")
    decoder_head_width: int = _size(64, "Width of one head.")
    shortcut: bool = setting(
        False, "Add a closed-form first guess to the decoder's output; far faster in short runs.", architecture=True
    )

    dropout: float = setting(
        0.1, "Dropout in the encoder. Its prenet takes five times this, up to 0.5; the decoder half.", ge=0, lt=1
    )
    out_size: int | None = setting(None, "Train the decoder on a random window of so many frames of a clip.", ge=4)
    prior_loss: bool = setting(True, "Train on the prior loss. It is logged either way.")
    sigma_min: float = setting(1e-4, "Noise left at the flow's end.", ge=0, lt=1)
    samples: int = setting(3, "Validation clips that each evaluation draws and speaks into RUN/media.", ge=0, le=32)

    @pydantic.model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.encoder_width % self.encoder_heads or self.speaker_width % self.encoder_heads:
            raise ValueError("encoder_heads must divide both encoder_width and speaker_width")
        if self.encoder_width < 4 * self.encoder_heads:
            raise ValueError("encoder_width must be at least 4 for each of the encoder_heads")
        return self


class VoiceOptions(VocoderOptions):
    """What an export fixes, or takes as its defaults."""

    steps: int | None = setting(
        None, "Steps of the flow; more are slower and a little finer. null: 10, or 2 after a refiner.", ge=1, le=1000
    )
    temperature: float = setting(0.667, "Scale of the starting noise; lower is steadier and flatter.", ge=0, le=5)
    length_scale: float = setting(1.0, "Stretches the speech: 1.2 is slower, 0.8 faster.", ge=0.1, le=5)
    pitch_shift: float = setting(0.0, "Semitones higher, or lower, for a model that predicts pitch.", ge=-12, le=12)


class GraphOptions(Settings):
    precision: Literal["fp32", "int8"] = setting("fp32", "Of the decoder. int8: smaller and faster, and less exact.")


class VoiceExportOptions(GraphOptions, VoiceOptions):
    language: Language | None = setting(
        None, "The language in which a voice trained on characters says digits. By default, the run's."
    )


class SherpaOptions(LexiconOptions, VoiceExportOptions):
    words: list[Annotated[str, pydantic.Field(pattern=r"^[^.,;:!?|#\n]+$")]] = setting(
        [], "More words for lexicon.txt, such as names; without punctuation."
    )


class SynthesisOptions(LexiconOptions, VoiceOptions):
    speaker: str | None = setting(None, "Who speaks, in rows that name nobody.")
    language: Language | None = setting(None, "Whose words numbers are read in. null: the run's.")
    seed: int = setting(0, "Seeds the noise.", ge=0, lt=2**32)
    batch_size: int = setting(16, "Sentences spoken at once. Bounds memory, and changes no result.", ge=1)


class EvaluateOptions(JudgeOptions, SynthesisOptions):
    pass
