"""The settings and options that both tasks share."""

from __future__ import annotations

from pathlib import Path

from graftwork import setting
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
        "How text is read: as phonemes from espeak-ng, as characters of any script, or as ipa if the texts are "
        "already phonemes. "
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
        "(kmeans-pitch in an aligned run). Precomputed codes do not need a codec.",
    )
    codebooks: int | None = setting(
        None,
        "The number of codes in a frame. By default, as many as the dataset or the codec has.",
        architecture=True,
        ge=1,
        le=MOST_CODEBOOKS,
    )
    codebook_size: int | None = setting(
        None,
        "The number of codes in a codebook. By default, the codec's. Required for precomputed codes without a codec.",
        ge=2,
        le=2**20,
    )
    mel: MelSettings = setting(MelSettings(), "The spectrogram that the kmeans codec quantises.", architecture=True)
    takes: int | None = setting(
        1,
        "How often each clip is encoded, a fraction of a frame apart. This helps a small corpus. "
        "By default, up to 8 times, to make about an hour.",
        ge=1,
        le=64,
    )
    samples: int = setting(4, "How many validation texts each evaluation synthesises into RUN/media.", ge=0)

    @property
    def codes_in_frame(self) -> int | None:
        """With `codebooks=0`, a frame still has one code, in the text row."""
        return 1 if self.codebooks == 0 else self.codebooks

    @property
    def is_aligned(self) -> bool:
        return self.align and self.front_end is not None


class SpeakingOptions(SamplingOptions, LexiconOptions, VocoderOptions):
    speaker: str | None = setting(None, "The speaker for rows that do not name one.")
    language: Language | None = setting(None, "The language in which numbers are read aloud. By default, the run's.")
    reference: Path | None = setting(None, "A clip whose voice to imitate, or a .npy file of its codes.")
    reference_text: str | None = setting(None, "The transcript of the reference.")
    max_frames: int | None = setting(
        None, "Cut a sentence off after this many frames, with a warning. By default, where the context ends.", ge=1
    )
    codec: str | None = setting(
        None, "The codec that decodes the output of a run that was trained on precomputed codes."
    )
    batch_size: int = setting(16, "How many sentences to generate at once. Lower it to use less memory.", ge=1, le=1024)
