"""Transcribes short clips with Whisper."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from graftwork import Base, UserError, component, to_device
from graftwork_audio.extras import require_extra
from graftwork_audio.waves import batched

Wave = np.ndarray | Tensor
"""Mono samples, on the CPU."""

DEFAULT_TRANSCRIBER = "openai/whisper-small"
"""The smallest Whisper that is usable in most of its languages, and the largest that runs in real time on a CPU."""

_RATE, _WINDOW_SECONDS = 16_000, 30
_BATCH, _ATTENTION_SCORES_PER_CHUNK = 8, 2**21
_MIN_TOKENS, _TOKENS_PER_SECOND = 16, 15
"""English needs about 4 tokens a second, and scripts that Whisper spells in bytes three times that."""
_WHISPER_CODES = {"cmn": "zh", "nb": "no", "jv": "jw", "fil": "tl", "hyw": "hy"}
"""Where espeak-ng has another code than Whisper."""


class Transcriber:
    """A Whisper model, by hub name or folder. It decodes greedily, so it is deterministic."""

    def __init__(self, name: str = DEFAULT_TRANSCRIBER, device: torch.device | str = "cpu") -> None:
        require_extra("judge", "transcribing", "graftwork_hf", "transformers")
        from transformers import AutoModelForSpeechSeq2Seq, WhisperFeatureExtractor

        from graftwork_hf import load_config, load_model, load_tokenizer, pin_revision

        self.name, self.device = name, torch.device(device)
        try:
            base = Base(name, None if os.path.isdir(name) else pin_revision(name))
            if (kind := load_config(base).model_type) != "whisper":
                raise UserError(f"it is a {kind} model. Name a Whisper model, such as {DEFAULT_TRANSCRIBER}.")
            self._tokenizer = load_tokenizer(base)
            self._model = load_model(AutoModelForSpeechSeq2Seq, base)
        except UserError as error:
            raise UserError(f"cannot load the transcriber {name}: {error.cause}") from error
        self._model.to(self.device, _dtype(self.device))
        if self._model.dtype == torch.bfloat16:
            self._model.config._attn_implementation = _register_attention()
        self._extract = WhisperFeatureExtractor(feature_size=self._model.config.num_mel_bins)
        options = self._model.generation_config
        tokens = getattr(options, "lang_to_id", {}) if getattr(options, "is_multilingual", False) else {}
        self._languages: dict[str, int] = {token.strip("<|>"): number for token, number in tokens.items()}
        """Empty for a model that knows only English."""

    def code(self, language: str) -> str:
        """Whisper's code for its own or espeak-ng's (`de`, `en-us`, `cmn`), or a `UserError`."""
        code = language.lower().replace("_", "-").partition("-")[0]
        code = _WHISPER_CODES.get(code, code)
        if code not in (known := sorted(self._languages) or ["en"]):
            raise UserError(f'{self.name} does not know the language "{language}". It knows: {", ".join(known)}.')
        return code

    def transcribe(self, waves: Sequence[Wave], sample_rate: int, language: str | None) -> list[str]:
        """The text of each mono wave; empty for silence. Without a `language`, each wave's own is detected."""
        return [text for text, _ in self.scored(waves, sample_rate, language)]

    def scored(self, waves: Sequence[Wave], sample_rate: int, language: str | None) -> list[tuple[str, float]]:
        """As `transcribe`, each text with the mean log-probability of its tokens."""
        code = self.code(language) if language else None
        windows = [(number, window) for number, wave in enumerate(waves) for window in _windows(wave, sample_rate)]
        texts, scores = [""] * len(waves), [list[float]() for _ in waves]
        for numbered in batched(windows, _BATCH):
            numbers, batch = zip(*numbered, strict=True)
            for number, (text, log_probs) in zip(numbers, self._decode(batch, code), strict=True):
                texts[number] = " ".join(f"{texts[number]} {text}".split())
                scores[number] += log_probs
        return [(text, sum(log_probs) / max(len(log_probs), 1)) for text, log_probs in zip(texts, scores, strict=True)]

    def detect(self, waves: Sequence[Wave], sample_rate: int) -> str:
        """The most likely language of a few clips together, which is more reliable than detecting it in each."""
        windows = [window for wave in waves for window in _windows(wave, sample_rate)][:_BATCH]
        if not self._languages or not windows:
            return "en"
        start = torch.full((len(windows), 1), self._model.config.decoder_start_token_id, device=self.device)
        with self._running():
            logits = self._model(self._features(windows), decoder_input_ids=start).logits[:, 0].float().cpu()
        votes = logits[:, list(self._languages.values())].softmax(1).sum(0)
        return list(self._languages)[int(votes.argmax())]

    def _decode(self, windows: Sequence[np.ndarray], code: str | None) -> Iterator[tuple[str, list[float]]]:
        """Each window's text, and its tokens' log-probabilities."""
        from transformers import LogitsProcessorList

        # Whisper can repeat itself without end. Each clip has its own limit, so its text is independent of its batch.
        max_tokens = self._model.config.max_target_positions - 4  # Whisper's prompt has four tokens
        limits = [min(max_tokens, _MIN_TOKENS + _TOKENS_PER_SECOND * len(window) // _RATE) for window in windows]
        options = {"language": code, "task": "transcribe"} if self._languages else {}
        steps: list[Tensor] = []

        def record_best_score(_: Tensor, logits: Tensor) -> Tensor:
            steps.append(logits.float().log_softmax(1).amax(1))
            return logits

        with self._running():
            output = self._model.generate(
                self._features(windows),
                max_new_tokens=max(limits),
                do_sample=False,
                num_beams=1,
                force_unique_generate_call=True,
                synced_gpus=False,
                logits_processor=LogitsProcessorList([record_best_score]),
                **options,
            )
        special = set(self._tokenizer.all_special_ids)
        rows = zip(output[:, -len(steps) :].tolist(), torch.stack(steps, 1).tolist(), limits, strict=True)
        for tokens, scores, limit in rows:
            said = [place for place, token in enumerate(tokens[:limit]) if token not in special]
            text = self._tokenizer.decode([tokens[place] for place in said], clean_up_tokenization_spaces=False)
            yield text, [scores[place] for place in said]

    def _features(self, windows: Sequence[np.ndarray]) -> Any:
        """[windows, mels, 3000]"""
        features = self._extract(list(windows), sampling_rate=_RATE, return_tensors="pt").input_features
        return to_device(features, self.device).to(self._model.dtype)

    @contextmanager
    def _running(self) -> Iterator[None]:
        from graftwork_hf import quiet

        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), quiet():
            yield


def _dtype(device: torch.device) -> torch.dtype:
    """16 bits where the hardware has them, which is several times as fast."""
    if device.type != "cpu":
        return torch.float16 if device.type == "cuda" else torch.float32
    cpu = component("device", "cpu")
    return torch.bfloat16 if cpu(cpu.Settings()).precisions()[0] == "bf16" else torch.float32


def _register_attention() -> str:
    """On a CPU in bf16, attention over the audio is two to four times as fast with plain matmuls as with SDPA."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any) -> Any:
        if module.is_causal:
            return sdpa_attention_forward(module, query, key, value, *mask, **options)
        heads = [each.flatten(0, 1) for each in (query * options["scaling"], key, value)]
        heads_per_chunk = max(1, _ATTENTION_SCORES_PER_CHUNK // (query.shape[2] * key.shape[2]))
        parts = zip(*(each.split(heads_per_chunk) for each in heads), strict=True)
        attended = torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in parts])
        return attended.view(query.shape).transpose(1, 2).contiguous(), None

    AttentionInterface.register(name := "graftwork_whisper_sdpa", attend)
    AttentionMaskInterface.register(name, sdpa_mask)
    return name


def _windows(wave: Wave, sample_rate: int) -> Iterator[np.ndarray]:
    """Resample, normalise and split into Whisper's windows. Silence gives none, as Whisper would invent words."""
    samples = np.nan_to_num(np.asarray(wave, np.float32), posinf=0, neginf=0)
    if (peak := np.abs(samples).max(initial=0)) < 1e-4:
        return
    samples = soxr.resample(0.5 * samples / peak, sample_rate, _RATE)
    most, tenth = _WINDOW_SECONDS * _RATE, _RATE // 10
    while len(samples) > most:
        energies = np.square(samples[most // 2 : most]).reshape(-1, tenth).sum(1)
        cut = most // 2 + int(energies.argmin()) * tenth + tenth // 2
        yield samples[:cut]
        samples = samples[cut:]
    if len(samples):
        yield samples
