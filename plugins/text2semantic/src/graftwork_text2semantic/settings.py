"""The settings and options that both tasks share."""

from __future__ import annotations

from pathlib import Path

from graftwork import (
    setting,
)
from graftwork_audio.judging import VoiceSettings
from graftwork_audio.languages import Language
from graftwork_audio.lexicon import LexiconOptions
from graftwork_audio.mels import MelSettings
from graftwork_audio.teacher import TeacherSettings
from graftwork_audio.text import FrontEndKind
from graftwork_audio.vocoders import VocoderOptions
from graftwork_text2semantic.codes import MOST_CODEBOOKS
from graftwork_text2semantic.sampling import SamplingOptions


class SpeakingSettings(TeacherSettings, VoiceSettings):
    front_end: FrontEndKind | None = setting(
        None,
        "phonemes: by espeak-ng. characters: any script. ipa: the texts are phonemes. "
        "By default the model reads the text as it is written.",
        architecture=True,
    )
    align: bool = setting(
        False,
        "With a front end, tell the model which sound each frame belongs to. It then needs far less speech.",
        architecture=True,
    )
    codec: str | None = setting(
        None,
        "A name from `graftwork list codecs`, a hub name or a folder. By default the base model's, or else kmeans "
        "(kmeans-pitch in an aligned run). Ready codes need none.",
    )
    codebooks: int | None = setting(
        None, "Codes in a frame. null: as the data or the codec has them.", architecture=True, ge=1, le=MOST_CODEBOOKS
    )
    codebook_size: int | None = setting(
        None, "Codes in a codebook. null: the codec's; ready codes without one need it.", ge=2, le=2**20
    )
    mel: MelSettings = setting(MelSettings(), "The spectrogram that the kmeans codec quantises.", architecture=True)
    takes: int | None = setting(
        1,
        "How often each clip is encoded, a fraction of a frame apart. This helps a small corpus. "
        "null: up to 8 times, to make about an hour.",
        ge=1,
        le=64,
    )
    samples: int = setting(4, "Validation texts that each evaluation speaks into RUN/media.", ge=0)

    @property
    def is_aligned(self) -> bool:
        return self.align and self.front_end is not None


class SpeakingOptions(SamplingOptions, LexiconOptions, VocoderOptions):
    speaker: str | None = setting(None, "For rows that name none.")
    language: Language | None = setting(None, "Whose words numbers are read in. null: the run's.")
    reference: Path | None = setting(None, "A clip whose voice to go on in, or a .npy file of its codes.")
    reference_text: str | None = setting(None, "What the reference says.")
    max_frames: int | None = setting(None, "Stop a sentence here, with a warning. null: where the context ends.", ge=1)
    codec: str | None = setting(None, "For a run that was trained on ready codes: the codec that makes them sound.")
    batch_size: int = setting(16, "Sentences generated at once. Bounds memory.", ge=1, le=1024)
