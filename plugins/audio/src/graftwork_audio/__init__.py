"""What speech tasks share. This module only offers components; the README lists the submodules' public names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graftwork import Component, hookimpl
from graftwork_audio import hookspecs

if TYPE_CHECKING:
    import pluggy

__all__: list[str] = []


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


@hookimpl
def graftwork_vocoders() -> list[Component]:
    return [
        Component(
            "griffin-lim", "Estimates phases; needs no weights", "graftwork_audio.vocoders.griffin_lim:GriffinLim"
        ),
        Component(
            "harmonic", "Driven by the model's pitch; needs no weights", "graftwork_audio.vocoders.harmonic:Harmonic"
        ),
        Component("hifigan", "A HiFi-GAN generator that you supply", "graftwork_audio.vocoders.hifigan:HifiGan"),
        Component("vocos", "Vocos, from the hub or a folder", "graftwork_audio.vocoders.vocos:Vocos"),
    ]


@hookimpl
def graftwork_codecs() -> list[Component]:
    neural = "graftwork_audio.codecs.neural"
    return [
        Component("kmeans", "Residual k-means over mels, fitted on the corpus", "graftwork_audio.codecs.kmeans:KMeans"),
        Component(
            "kmeans-pitch",
            "Residual k-means over spectral envelopes and pitch, fitted on the corpus",
            "graftwork_audio.codecs.kmeans_pitch:PitchKMeans",
        ),
        Component("encodec", "Encodec from transformers: 24 kHz, 75 frames a second", f"{neural}:Encodec"),
        Component("mimi", "Mimi from transformers: 24 kHz, 12.5 frames a second", f"{neural}:Mimi"),
        Component("dac", "The Descript audio codec from transformers", f"{neural}:Dac"),
        Component("xcodec2", "Xcodec2 from transformers: one codebook; needs torchaudio", f"{neural}:Xcodec2"),
        Component("neucodec", "NeuCodec from transformers: one codebook, for NeuTTS", f"{neural}:NeuCodec"),
        Component("snac", "SNAC: seven codes a frame, for Orpheus", "graftwork_audio.codecs.snac:Snac"),
    ]


@hookimpl
def graftwork_speech_layouts() -> list[Component]:
    in_order = [
        ("kaldi", "A Kaldi data folder: wav.scp, text, utt2spk, segments", "kaldi:Kaldi"),
        ("inworld", "Inworld's train_samples.jsonl, with train_codes.npy", "inworld:Inworld"),
        ("common-voice", "A language's folder in Common Voice", "common_voice:CommonVoice"),
        ("list-folder", "A folder with metadata.csv, or with train, val and test lists", "list_folders:ListFolder"),
        ("clip-folder", "Clips or .npy codes, each with a .txt or .lab beside it", "clip_folders:ClipFolder"),
        ("shards", "A Hugging Face dataset on disk, with paths or audio bytes", "records:Shards"),
        ("list", "Lines such as path|speaker|text, without a header", "lists:HeaderlessList"),
        ("records", "A table with a header, JSON or Parquet; NeMo's manifests", "records:RecordFile"),
        ("vctk", "A tree of audio, and txt/ as a tree of transcripts", "clip_folders:Vctk"),
        ("librispeech", "Clips with a .trans.txt in each chapter's folder", "clip_folders:LibriSpeech"),
        ("split-folders", "A subfolder for each split, in any of these layouts", "list_folders:SplitFolders"),
        ("outer-folder", "A folder whose only subfolder is in any of these layouts", "list_folders:OuterFolder"),
    ]
    return [
        Component(name, summary, f"graftwork_audio.layouts.{target}", rank=-position)
        for position, (name, summary, target) in enumerate(in_order, start=1)
    ]
