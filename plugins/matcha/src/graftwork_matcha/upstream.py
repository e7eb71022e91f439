"""Imports a Lightning checkpoint of the original Matcha-TTS."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic
import torch
from torch import Tensor

from graftwork import Assets, Imported, UserError, first_line
from graftwork_audio.checkpoints import load_checkpoint
from graftwork_audio.mels import Mel, MelSettings
from graftwork_audio.speakers import Speakers
from graftwork_audio.text import MATCHA_SYMBOLS, FrontEnd
from graftwork_matcha.model import MatchaModel
from graftwork_matcha.settings import MatchaSettings

log = logging.getLogger("graftwork")

_RENAMES = {
    r"^spk_emb": "voices",
    r"^encoder\.emb": "encoder.embedding",
    r"^encoder\.proj_m": "encoder.mean",
    r"^encoder\.proj_w": "encoder.duration",
    r"encoder\.attn_layers|encoder\.ffn_layers": "layers",
    r"encoder\.norm_layers_1\.(\d+)": r"layers.\1.attention_norm",
    r"encoder\.norm_layers_2\.(\d+)": r"layers.\1.feed_forward_norm",
    r"prenet\.(conv|norm)_layers": r"prenet.\1s",
    r"duration\.(conv|norm)_1": r"duration.\1s.0",
    r"duration\.(conv|norm)_2": r"duration.\1s.1",
    r"^(encoder\..*)\.gamma$": r"\1.weight",
    r"^(encoder\..*)\.beta$": r"\1.bias",
    r"estimator\.": "",
    r"time_mlp\.linear_1": "time_in",
    r"time_mlp\.linear_2": "time_out",
    r"down_blocks\.0\.2\.conv": "halve",
    r"down_blocks\.1\.2": "after_down",
    r"up_blocks\.0\.2\.conv\.weight": "redouble.weight",
    r"up_blocks\.0\.2\.conv\.bias": "redouble_bias",
    r"up_blocks\.1\.2": "after_up",
    r"mid_blocks": "middle_blocks",
    r"_blocks\.(\d+)\.0": r".\1",
    r"_blocks\.(\d+)\.1": r".\1.layers",
    r"block1": "first",
    r"block2": "second",
    r"final_block": "final",
    r"block\.0": "conv",
    r"block\.1": "norm",
    r"mlp\.1": "time",
    r"res_conv": "bypass",
    r"norm1": "attention_norm",
    r"norm3": "feed_forward_norm",
    r"conv_q|attn1\.to_q": "query",
    r"conv_k|attn1\.to_k": "key",
    r"conv_v|attn1\.to_v": "value",
    r"conv_1|ff\.net\.0\.proj": "expand",
    r"conv_2|ff\.net\.2": "contract",
    r"ff\.net\.0": "snake",
    r"conv_o|attn1\.to_out\.0|final_proj|proj": "out",
}
"""Applied in order to each of the original's names."""
_MEL_KEYS = {"sample_rate": "sample_rate", "hop": "hop_length", "fft": "n_fft", "f_min": "f_min", "f_max": "f_max"}


def convert_weights(original: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {}
    for name, tensor in original.items():
        if name in ("mel_mean", "mel_std"):
            continue
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name == "decoder.redouble.weight":
            tensor = tensor.permute(2, 1, 0).flatten(0, 1)  # [in, out, 4] -> [4 × out, in]
        elif tensor.ndim == 3:
            tensor = tensor.transpose(1, 2).flatten(1)  # [out, in, kernel] -> [out, kernel × in]
        weights[name] = tensor.float()
    return weights


def import_checkpoint(path: Path, assets: Assets) -> Imported:
    if path.suffix.lower() == ".onnx":
        raise UserError(
            f"--base {path}: an ONNX voice cannot be fine-tuned. A Piper voice can teach a new one: task.teacher={path}"
        )
    content = {} if path.is_dir() else load_checkpoint(path)
    original = content.get("state_dict", content)
    if not isinstance(original, dict) or "encoder.emb.weight" not in original:
        raise UserError(f"--base {path}: this is not a Matcha-TTS checkpoint. Give its .ckpt file, or an earlier run.")
    try:
        weights = convert_weights(original)
        symbols, bins = len(weights["encoder.embedding.weight"]), len(weights["encoder.mean.weight"])
        speakers = len(weights.get("voices.weight", ()))
        data = content.get("datamodule_hyper_parameters") or {}
        values = _sizes(weights, content) | _data_settings(data, bins)
        settings = MatchaSettings(**values)
        with torch.device("meta"):
            expected = MatchaModel(settings, len(MATCHA_SYMBOLS), Mel(bins=bins), speakers, speakers > 0).state_dict()
        for name in sorted(expected.keys() | weights.keys()):
            if name not in expected or name not in weights or expected[name].shape != weights[name].shape:
                raise ValueError(f"{symbols} symbols" if symbols != len(MATCHA_SYMBOLS) else f"no fit for {name}")
        mel = Mel(**values["mel"], mean=float(original["mel_mean"]), std=float(original["mel_std"]))
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else first_line(error)
        raise UserError(
            f"--base {path}: this checkpoint is of a variant of Matcha-TTS that cannot be imported ({cause}). "
            "Its sizes may differ from the original's; its kinds of layer, symbols and cleaners may not."
        ) from error
    for difference in _training_differences(content, data):
        log.warning("--base %s: %s", path, difference)
    mel.store(assets)
    FrontEnd(settings.front_end, MATCHA_SYMBOLS).store(assets)
    Speakers([str(number) for number in range(speakers)]).store(assets)
    assets.save("model", {"appends_voices": speakers > 0})
    return Imported(weights, values)


def _hyper_parameter(checkpoint: Mapping[str, Any], name: str, default: Any) -> Any:
    value = checkpoint.get("hyper_parameters")
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return default if value is None else value


def _training_differences(checkpoint: Mapping[str, Any], data: Mapping[str, Any]) -> Iterator[str]:
    """How the checkpoint's training differed from this task's defaults, where its weights do not show it."""
    for theirs, ours in (("cfm.sigma_min", "sigma_min"), ("prior_loss", "prior_loss"), ("out_size", "out_size")):
        default = MatchaSettings.model_fields[ours].default
        if (value := _hyper_parameter(checkpoint, theirs, default)) != default:
            yield f"it was trained with {theirs}={value}, which is not imported. task.{ours} sets it."
    if _hyper_parameter(checkpoint, "use_precomputed_durations", False):
        yield "it was trained on given durations (use_precomputed_durations). Here they come from the alignment search."
    if "transliteration_cleaners" in (data.get("cleaners") or ()):
        yield "its texts were transliterated (transliteration_cleaners), and ours are not. Write texts in ASCII."


def _sizes(weights: Mapping[str, Tensor], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The shapes give every size but the numbers of heads."""

    def count(prefix: str) -> int:
        return len({name.removeprefix(prefix).partition(".")[0] for name in weights if name.startswith(prefix)})

    encoder_heads = int(_hyper_parameter(checkpoint, "encoder.encoder_params.n_heads", 2))
    decoder_heads = int(_hyper_parameter(checkpoint, "decoder.num_heads", 2))
    return {
        "encoder_width": weights["encoder.embedding.weight"].shape[1],
        "encoder_feed_forward": len(weights["encoder.layers.0.expand.weight"]),
        "encoder_layers": count("encoder.layers."),
        "encoder_heads": encoder_heads,
        "duration_width": weights["encoder.duration.out.weight"].shape[1],
        # Without speakers it is never used, and only has to be divisible by the number of heads.
        "speaker_width": weights["voices.weight"].shape[1] if "voices.weight" in weights else 32 * encoder_heads,
        "decoder_width": weights["decoder.out.weight"].shape[1],
        "decoder_middle": count("decoder.middle."),
        "decoder_layers": count("decoder.down.0.layers."),
        "decoder_heads": decoder_heads,
        "shortcut": False,
        "pitch": False,
        "decoder_head_width": len(weights["decoder.down.0.layers.0.query.weight"]) // decoder_heads,
    }


def _data_settings(data: Mapping[str, Any], bins: int) -> dict[str, Any]:
    """The settings that the checkpoint records for its data. Those that it leaves out are LJSpeech's."""
    mel = {ours: data.get(theirs, getattr(Mel, ours)) for ours, theirs in _MEL_KEYS.items()} | {"bins": bins}
    mel["f_max"] = mel["f_max"] or mel["sample_rate"] / 2
    cleaners = list(data.get("cleaners") or ["english_cleaners2"])
    if cleaners not in (["english_cleaners2"], ["basic_cleaners"], ["transliteration_cleaners"]):
        raise ValueError(f"the cleaners {cleaners}")
    if not data.get("add_blank", True) or data.get("win_length", mel["fft"]) != mel["fft"]:
        raise ValueError("no blanks, or a window shorter than the FFT")
    front_end = "phonemes" if cleaners == ["english_cleaners2"] else "characters"
    return {"front_end": front_end, "mel": MelSettings(**mel).model_dump()}
