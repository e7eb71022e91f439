"""The formats `piper` and `sherpa-onnx`: one graph from symbols to sound, and what each runtime reads beside it."""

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

from graftwork import Exporter, Run, UserError
from graftwork_audio.lexicon import read_lexicon
from graftwork_audio.mels import Mel
from graftwork_audio.phonemes import espeak_data, espeak_voice
from graftwork_audio.runtime import onnx_session
from graftwork_audio.text import FrontEnd
from graftwork_audio.vocoders import vocoder_name
from graftwork_matcha.export.graph import Graph, add_synthesis, declared
from graftwork_matcha.export.lexicon import lexicon
from graftwork_matcha.export.mel_graph import SAMPLE_SCALE, TOLERANCES, mel_difference, sample_sentences
from graftwork_matcha.export.symbol_ids import RESERVED, SymbolIds
from graftwork_matcha.settings import SherpaOptions, VoiceExportOptions
from graftwork_matcha.synthesis import vocoder_for

log = logging.getLogger("graftwork")

FORMAT_VERSION = 1
_SOUND_TOLERANCE = 0.1
"""Of the difference in spectrum, relative to the spectrum. Griffin-Lim magnifies rounding into other phases."""


class _Voice(Exporter):
    Options = VoiceExportOptions
    options: VoiceExportOptions
    format: str

    @abstractmethod
    def write_companions(self, task: Any, ids: SymbolIds, graph_file: Path) -> None: ...

    @abstractmethod
    def read_ids(self, graph_file: Path) -> dict[str, list[int]]:
        """Each code point's ids, from what `write_companions` wrote."""

    def write(self, run: Run, path: Path) -> None:
        task: Any = run.task
        model: Any = run.merged()
        vocoder = vocoder_for(model, task.mel, self.options)
        self.vocoder = vocoder_name(self.options, has_pitch=model.prosody is not None)
        ids = SymbolIds(task.front_end, self.options.language)
        self.steps = self._steps(run)
        path.mkdir()
        self.write_companions(task, ids, self._graph_file(path))
        log.info("Exporting the voice, with the vocoder %s and %d steps.", self.vocoder, self.steps)

        graph = Graph()
        inputs = [declared("input", np.int64, [1, "ids"]), declared("input_lengths", np.int64, [1])]
        inputs.append(declared("scales", np.float32, [3]))  # noise, length, and the durations' noise, which is none
        if len(task.speakers) > 1:
            inputs.append(declared("sid", np.int64, [1]))
            graph.add("Identity", ["sid"], "speaker")
        else:
            graph.constant("speaker", [0], np.int64)
        graph.constant("steps", [self.steps], np.int64)
        for place, name in enumerate(("temperature", "length_scale")):
            graph.add("Gather", ["scales", graph.constant(f"place_of_{name}", [place], np.int64)], name)
        graph.add("Reshape", ["input", graph.constant("flat", [-1], np.int64)], "ids")
        graph.call(ids, {"ids": torch.full([9], len(RESERVED))}, "tokens", ids)
        add_synthesis(graph, model, task.mel, self.options.precision == "int8", self.options.pitch_shift)
        features = {"mel": torch.zeros(11, task.mel.bins)}
        if vocoder.needs_pitch:
            features["pitch"] = torch.ones(11, 2)
        module = vocoder.exportable()
        graph.call(module, features, "samples", module)
        graph.add("Clip", ["samples", graph.constant("lowest", -1), graph.constant("highest", 1)], "bounded")
        graph.add("Reshape", ["bounded", graph.constant("one_channel", [1, 1, -1], np.int64)], "output")
        whole = graph.model(inputs, declared("output", np.float32, [1, 1, "samples_count"]), _metadata(task))
        self._graph_file(path).write_bytes(whole.SerializeToString())

    def verify(self, run: Run, path: Path) -> float:
        """The mel inside the graph against the model's, and the graph's sound against the vocoder's."""
        import onnx

        self.tolerance = TOLERANCES[self.options.precision]
        task: Any = run.task
        whole, table = onnx.load(self._graph_file(path), format="protobuf"), self.read_ids(self._graph_file(path))
        whole.graph.output.append(declared("mel", np.float32, ["frames", task.mel.bins]))
        model: Any = run.model
        vocoder = vocoder_for(model, task.mel, self.options)
        if vocoder.needs_pitch:
            whole.graph.output.append(declared("pitch", np.float32, ["frames", 2]))
        session = onnx_session(whole.SerializeToString())
        differences = []
        for sentence in sample_sentences(task):
            rows = [row for row in sentence.tokens[1::2] if _can_be_sent(task.front_end, row)]
            parts = unicodedata.normalize("NFD", task.front_end.decode(rows))
            sent = [1, 0, *(each for part in parts for each in (*table[part], 0)), 2]
            feed = {"input": np.array([sent], np.int64), "input_lengths": np.array([len(sent)], np.int64)}
            feed |= {
                "scales": np.array([0, SAMPLE_SCALE, 0], np.float32),
                "sid": np.array([sentence.speaker], np.int64),
            }
            sound, mel, *pitch = session.run(None, {entry.name: feed[entry.name] for entry in session.get_inputs()})
            tokens = [0, *(token for row in rows for token in (row, 0))]
            as_sent = replace(sentence, tokens=tokens)
            differences.append(mel_difference(run, as_sent, self._steps(run), mel, self.options.pitch_shift))
            expected = vocoder(*map(torch.from_numpy, [mel, *pitch])).clamp(-1, 1).numpy()
            error = _sound_error(task.mel, sound.ravel(), expected)
            if not error <= _SOUND_TOLERANCE:
                log.warning("The sound differs from the vocoder's by %.2g. The limit is %g.", error, _SOUND_TOLERANCE)
                return np.inf  # the error itself is not on the scale of the mel's tolerance
        return float(np.max(differences))

    def _steps(self, run: Run) -> int:
        model: Any = run.model
        return int(self.options.steps or model.usual_steps)

    def _graph_file(self, folder: Path) -> Path:
        return folder / f"{self.out.name.removesuffix('.onnx')}.onnx"


class Piper(_Voice):
    format = "piper"

    def write_companions(self, task: Any, ids: SymbolIds, graph_file: Path) -> None:
        code, options = task.front_end.language or "en-us", self.options
        family, _, region = code.partition("-")
        config = {
            "graftwork": {"version": FORMAT_VERSION, "vocoder": self.vocoder, "steps": self.steps},
            "dataset": graph_file.stem,
            "audio": {"sample_rate": task.mel.sample_rate, "quality": "medium"},
            "language": {"code": f"{family}_{region.upper()}" if len(region) == 2 else family, "family": family},
            "espeak": {"voice": _voice(task)},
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
        return dict(json.loads(Path(f"{graph_file}.json").read_bytes())["phoneme_id_map"])


class Sherpa(_Voice):
    """What sherpa-onnx calls a VITS model from Piper. It does not look inside."""

    format = "sherpa-onnx"
    Options = SherpaOptions
    options: SherpaOptions

    def write_companions(self, task: Any, ids: SymbolIds, graph_file: Path) -> None:
        if self.options.model_fields_set & {"temperature", "length_scale"}:
            raise UserError("sherpa-onnx takes temperature and length_scale when it speaks. Leave them out here.")
        if self.options.lexicon and task.front_end.kind != "phonemes":
            raise UserError("lexicon: sherpa-onnx looks words up only for a voice that reads phonemes. Leave it out.")
        # It has one id for a symbol. Padding, which the graph drops, stands for none.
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


def _voice(task: Any) -> str:
    language = task.front_end.language or "en-us"
    return espeak_voice(language) if task.front_end.kind == "phonemes" else language


def _can_be_sent(front_end: FrontEnd, row: int) -> bool:
    """Neither a symbol that the runtimes reserve, nor an accent, which might join the letter before it."""
    symbol = front_end.symbols[row]
    return symbol not in (*RESERVED, *front_end.silent) and not unicodedata.combining(symbol)


def _metadata(task: Any) -> dict[str, object]:
    """What sherpa-onnx reads. Piper reads none of it."""
    about: dict[str, object] = {"model_type": "vits", "version": FORMAT_VERSION, "sample_rate": task.mel.sample_rate}
    about |= {"n_speakers": max(1, len(task.speakers)), "language": _voice(task), "voice": _voice(task)}
    if task.front_end.kind == "phonemes":
        return about | {"comment": "piper", "has_espeak": 1}
    return about | {"comment": "coqui", "frontend": "characters", "add_blank": 0, "use_eos_bos": 0}
