"""espeak-ng's shared library, which comes as a wheel and so needs no system package."""

from __future__ import annotations

import ctypes

import numpy as np

from graftwork_audio.extras import require_extra

SAMPLE_RATE = 22050
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_short), ctypes.c_int, ctypes.c_void_p)
_WORDS_PER_MINUTE = _UTF8 = _BY_CHARACTER = 1
"""espeakRATE, espeakCHARS_UTF8 and POS_CHARACTER in speak_lib.h."""


def locate() -> tuple[str, str]:
    """The paths of the library and of its data folder."""
    require_extra("phonemes", "espeak-ng", "espeakng_loader", "phonemizer")
    import espeakng_loader

    return espeakng_loader.get_library_path(), espeakng_loader.get_data_path()


class Synthesizer:
    """Each instance loads its own copy of the library, so the same sequence of calls always gives the same audio."""

    def __init__(self) -> None:
        library, data = locate()
        from phonemizer.backend.espeak.api import EspeakAPI

        self._owner = EspeakAPI(library, data)  # unloads the copy when it is collected
        self._library = self._owner._library
        self._library.espeak_ng_SetRandSeed(ctypes.c_long(1))

    def speak(self, text: str, voice: str = "en", words_per_minute: int = 175) -> np.ndarray:
        """Samples at `SAMPLE_RATE`, with no pause at the end."""
        samples: list[int] = []

        @_CALLBACK
        def collect(buffer: ctypes.Array[ctypes.c_short], count: int, events: int) -> int:
            samples.extend(buffer[:count] if count else ())
            return 0

        encoded = text.encode()
        self._library.espeak_SetSynthCallback(collect)
        self._library.espeak_SetVoiceByName(voice.encode())
        self._library.espeak_SetParameter(_WORDS_PER_MINUTE, words_per_minute, 0)
        self._library.espeak_Synth(encoded, ctypes.c_size_t(len(encoded) + 1), 0, _BY_CHARACTER, 0, _UTF8, None, None)
        return np.array(samples, np.float32) / 32768
