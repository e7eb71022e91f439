"""A Piper voice, run by onnxruntime. The program Piper is under the GPL, and is not needed."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from graftwork import UserError, first_line
from graftwork_audio.phonemes import phonemes
from graftwork_audio.runtime import onnx_session

REPOSITORY = "rhasspy/piper-voices"
_HUB_NAME = re.compile(r"(?P<locale>(?P<family>[a-z]+)_[A-Z]+)-(?P<speaker>\w+)-(?P<quality>x_low|low|medium|high)")
_PAD, _START, _END = "_", "^", "$"
_DEFAULT_SCALES = {"noise_scale": 0.667, "length_scale": 1.0, "noise_w": 0.8}
"""In the order of the graph's input `scales`."""


class PiperVoice:
    """`name` is a voice on the hub, such as en_US-john-medium, or an .onnx file with its .onnx.json beside it."""

    def __init__(self, name: str) -> None:
        self._place = f"task.teacher={name}"
        self.path = Path(name).expanduser()
        if self.path.is_file():
            config_path = Path(f"{self.path}.json")
            self.licence = f"the file MODEL_CARD that came with {self.path}"
        elif parts := _HUB_NAME.fullmatch(name):
            folder = "/".join(parts.group("family", "locale", "speaker", "quality"))
            config_path = self._download(f"{folder}/{name}.onnx.json")
            self.path = self._download(f"{folder}/{name}.onnx")
            self.licence = f"https://huggingface.co/{REPOSITORY}/blob/main/{folder}/MODEL_CARD"
        else:
            raise UserError(
                "there is no such file, and it is not the name of a Piper voice. "
                "Give an .onnx file, or a name such as en_US-john-medium.",
                place=self._place,
            )
        try:
            self.config = json.loads(config_path.read_bytes())
            self.rate = int(self.config["audio"]["sample_rate"])
            self.language = str(self.config["espeak"]["voice"]).lower()
            self._ids: dict[str, list[int]] = dict(self.config["phoneme_id_map"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{config_path} is missing, or is not a Piper voice's configuration. Copy the one that came with it.",
                place=self._place,
            ) from error

    def speak(self, texts: Iterable[str]) -> Iterator[np.ndarray]:
        """The samples of each text, at `rate`. The same texts in the same order always sound the same."""
        import onnxruntime

        onnxruntime.set_seed(0)
        try:
            session = onnx_session(self.path)
        except Exception as error:  # onnxruntime's errors have no common base class
            cause = f"onnxruntime cannot load it ({first_line(error)}). Copy the voice again."
            raise UserError(cause, place=self._place) from error
        chosen = self.config.get("inference", {})
        scales = np.array([chosen.get(name, default) for name, default in _DEFAULT_SCALES.items()], np.float32)
        for text in texts:
            ids = self.ids(text)
            feed = {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": scales,
                "sid": np.zeros(1, np.int64),  # the first speaker, in a voice that has several
            }
            yield session.run(None, {entry.name: feed[entry.name] for entry in session.get_inputs()})[0].ravel()

    def ids(self, text: str) -> list[int]:
        """What Piper would send to the voice."""
        reads_letters = self.config.get("phoneme_type") == "text"
        spelling = unicodedata.normalize("NFD", text) if reads_letters else phonemes(text, self.language)
        symbols = [_START, *(symbol for symbol in spelling if symbol in self._ids)]
        return [each for symbol in symbols for each in self._ids[symbol] + self._ids[_PAD]] + self._ids[_END]

    def _download(self, file: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(REPOSITORY, file))
        except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError) as error:
            raise UserError(
                f"it cannot be downloaded. Check the name at https://huggingface.co/{REPOSITORY} and your connection, "
                "or give the voice's .onnx file.",
                place=self._place,
            ) from error
