"""The formats `piper` and `sherpa-onnx`: one graph from symbols to audio, and the files that each runtime needs."""

from __future__ import annotations

import json
import logging
import shutil
import unicodedata
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graftwork import Exporter, UserError
from graftwork_audio.lexicon import read_lexicon
from graftwork_audio.mels import Mel
from graftwork_audio.phonemes import espeak_data, espeak_voice
from graftwork_audio.runtime import onnx_session
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import vocoder_name
from graftwork_matcha.export.graph import Graph, add_synthesis, declared
from graftwork_matcha.export.lexicon import lexicon
from graftwork_matcha.export.mel_graph import (
    SAMPLE_SCALE,
    TOLERANCES,
    mel_difference,
    run_graph,
    sample_sentences,
    with_blanks,
)
from graftwork_matcha.export.symbol_ids import RESERVED, SymbolIds
from graftwork_matcha.settings import SherpaOptions, VoiceExportOptions
from graftwork_matcha.synthesis import vocoder_for

log = logging.getLogger("graftwork")

FORMAT_VERSION = 1
_SOUND_TOLERANCE = 0.1
"""The largest relative error of the spectrum. Waveforms cannot be compared: rounding changes Griffin-Lim's phases."""


class _Voice(Exporter):
    Options = VoiceExportOptions
    options: VoiceExportOptions

    @abstractmethod
    def write_side_files(self, task: Any, ids: SymbolIds, graph_file: Path) -> None: ...

    @abstractmethod
    def read_ids(self, graph_file: Path) -> dict[str, list[int]]:
        """Each code point's ids, from what `write_side_files` wrote."""

    def write(self, run: Any, path: Path) -> None:
        task, options = run.task, self.options
        model = run.merged()
        vocoder = vocoder_for(model, task.mel, options)
        self.vocoder = vocoder_name(options, has_pitch=model.prosody is not None)
        self.steps = options.steps or model.default_steps
        ids = SymbolIds(task.front_end, options.language)
        path.mkdir()
        self.write_side_files(task, ids, self._graph_file(path))
        log.info("Exporting the voice, with the vocoder %s and %d steps.", self.vocoder, self.steps)

        graph = Graph()
        graph.input("input", np.int64, 1, "ids")
        graph.input("input_lengths", np.int64, 1)
        graph.input("scales", np.float32, 3)  # temperature, length scale, and the durations' noise, which is ignored
        if len(task.speakers) > 1:
            graph.add("Identity", [graph.input("sid", np.int64, 1)], "speaker")
        else:
            graph.constant("speaker", [0], np.int64)
        graph.constant("steps", [self.steps], np.int64)
        for index, name in enumerate(("temperature", "length_scale")):
            graph.add("Gather", ["scales", graph.constant(f"index_of_{name}", [index], np.int64)], name)
        graph.add("Reshape", ["input", graph.constant("flat", [-1], np.int64)], "ids")
        graph.call(ids.forward, ids, {"ids": torch.full([9], len(RESERVED))}, "tokens")
        add_synthesis(graph, model, task.mel, options.precision == "int8", options.pitch_shift)
        features = {"mel": torch.zeros(11, task.mel.bins)}
        if vocoder.needs_pitch:
            features["pitch"] = torch.ones(11, 2)
        module = vocoder.exportable()
        graph.call(lambda *inputs: module(*inputs).clamp(-1, 1).reshape(1, 1, -1), module, features, "output")
        graph.save(self._graph_file(path), declared("output", np.float32, 1, 1, "samples_count"), _metadata(task))

    def verify(self, run: Any, path: Path) -> float:
        """Compares the mel inside the graph with the model's, and the graph's audio with the vocoder's."""
        import onnx

        task, options = run.task, self.options
        self.tolerance = TOLERANCES[options.precision]
        table = self.read_ids(self._graph_file(path))
        exported = onnx.load(self._graph_file(path), format="protobuf")
        exported.graph.output.append(declared("mel", np.float32, "frames", task.mel.bins))
        vocoder = vocoder_for(run.model, task.mel, options)
        if vocoder.needs_pitch:
            exported.graph.output.append(declared("pitch", np.float32, "frames", 2))
        session = onnx_session(exported.SerializeToString())
        differences = []
        for sentence in sample_sentences(task):
            rows = [row for row in sentence.tokens[1::2] if _can_be_sent(task.front_end, row)]
            parts = unicodedata.normalize("NFD", task.front_end.decode(rows))
            sent = [RESERVED["^"], *with_blanks([each for part in parts for each in table[part]]), RESERVED["$"]]
            sound, mel, *pitch = run_graph(
                session, input=[sent], input_lengths=[len(sent)], scales=[0, SAMPLE_SCALE, 0], sid=[sentence.speaker]
            )
            as_sent = replace(sentence, tokens=with_blanks(rows))
            differences.append(mel_difference(run, as_sent, options.steps, mel, options.pitch_shift))
            expected = vocoder(*map(torch.from_numpy, [mel, *pitch])).clamp(-1, 1).numpy()
            error = _sound_error(task.mel, sound.ravel(), expected)
            if not error <= _SOUND_TOLERANCE:
                log.warning("The sound differs from the vocoder's by %.2g. The limit is %g.", error, _SOUND_TOLERANCE)
                return np.inf  # the error itself is not on the scale of the mel's tolerance
        return float(np.max(differences))

    def _graph_file(self, folder: Path) -> Path:
        return folder / f"{self.out.name.removesuffix('.onnx')}.onnx"


class Piper(_Voice):
    def write_side_files(self, task: Any, ids: SymbolIds, graph_file: Path) -> None:
        code, options = task.front_end.language or "en-us", self.options
        family, _, region = code.partition("-")
        config = {
            "graftwork": {"version": FORMAT_VERSION, "vocoder": self.vocoder, "steps": self.steps},
            "dataset": graph_file.stem,
            "audio": {"sample_rate": task.mel.sample_rate, "quality": "medium"},
            "language": {"code": f"{family}_{region.upper()}" if len(region) == 2 else family, "family": family},
            "espeak": {"voice": _voice_name(task)},
            "phoneme_type": "espeak" if task.front_end.kind == "phonemes" else "text",
            "inference": {"noise_scale": options.temperature, "length_scale": options.length_scale, "noise_w": 0.0},
            "hop_length": task.mel.hop,
            "num_symbols": ids.count,
            "num_speakers": max(1, len(task.speakers)),
            "speaker_id_map": {name: row for row, name in enumerate(task.speakers.names) if len(task.speakers) > 1},
            "phoneme_map": {},
            "phoneme_id_map": ids.table,
        }
        Path(f"{graph_file}.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")

    def read_ids(self, graph_file: Path) -> dict[str, list[int]]:
        return json.loads(Path(f"{graph_file}.json").read_bytes())["phoneme_id_map"]


class Sherpa(_Voice):
    """sherpa-onnx loads it as a VITS model from Piper, since it only sees the graph's inputs and outputs."""

    Options = SherpaOptions
    options: SherpaOptions

    def write_side_files(self, task: Any, ids: SymbolIds, graph_file: Path) -> None:
        if self.options.model_fields_set & {"temperature", "length_scale"}:
            raise UserError("sherpa-onnx takes temperature and length_scale when it speaks. Leave them out here.")
        if self.options.lexicon and task.front_end.kind != "phonemes":
            raise UserError("lexicon: sherpa-onnx looks words up only for a voice that reads phonemes. Leave it out.")
        # sherpa-onnx needs exactly one id for each symbol. A silent one gets the padding id, which the graph drops.
        single = {symbol: each[0] if each else 0 for symbol, each in ids.table.items()}
        lines = [f"{symbol} {each}\n" for symbol, each in single.items() if symbol == " " or not symbol.isspace()]
        (graph_file.parent / "tokens.txt").write_text("".join(lines), encoding="utf-8", newline="\n")
        if task.front_end.kind == "phonemes":
            entries = read_lexicon(self.options.lexicon) if self.options.lexicon else {}
            words = lexicon(task.front_end, self.options.words, entries)
            (graph_file.parent / "lexicon.txt").write_text(words, encoding="utf-8", newline="\n")
            data = espeak_data(task.front_end.language or "en-us")  # for sherpa-onnx 1
            shutil.copytree(data, graph_file.parent / "espeak-ng-data", ignore_dangling_symlinks=True)

    def read_ids(self, graph_file: Path) -> dict[str, list[int]]:
        lines = (graph_file.parent / "tokens.txt").read_text(encoding="utf-8").split("\n")[:-1]
        return {line[0]: [int(line[2:])] for line in lines}


def _sound_error(mel: Mel, found: np.ndarray, expected: np.ndarray) -> float:
    """The relative error of the spectrum, which is 1 for silence."""
    if found.shape != expected.shape:
        return np.inf
    found, expected = np.exp(mel(found)), np.exp(mel(expected))
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _voice_name(task: Any) -> str:
    language = task.front_end.language or "en-us"
    return espeak_voice(language) if task.front_end.kind == "phonemes" else language


def _can_be_sent(front_end: FrontEnd, row: int) -> bool:
    """Neither a symbol that the runtimes reserve, nor an accent, which might join the letter before it."""
    symbol = front_end.symbols[row]
    return symbol not in (*RESERVED, *front_end.silent) and not unicodedata.combining(symbol)


def _metadata(task: Any) -> dict[str, object]:
    """What sherpa-onnx reads. Piper reads none of it."""
    about: dict[str, object] = {
        "model_type": "vits",
        "version": FORMAT_VERSION,
        "sample_rate": task.mel.sample_rate,
        "n_speakers": max(1, len(task.speakers)),
        "language": _voice_name(task),
        "voice": _voice_name(task),
    }
    if task.front_end.kind == "phonemes":
        return about | {"comment": "piper", "has_espeak": 1}
    return about | {"comment": "coqui", "frontend": "characters", "add_blank": 0, "use_eos_bos": 0}
