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
        Component("hifigan", "A HiFi-GAN generator that you supply", "graftwork_audio.vocoders.hifigan:HifiGan"),
    ]


@hookimpl
def graftwork_codecs() -> list[Component]:
    neural = "graftwork_audio.codecs.neural"
    return [
        Component("kmeans", "Residual k-means over mels, fitted on the corpus", "graftwork_audio.codecs.kmeans:KMeans"),
        Component("encodec", "Encodec from transformers: 24 kHz, 75 frames a second", f"{neural}:Encodec"),
        Component("mimi", "Mimi from transformers: 24 kHz, 12.5 frames a second", f"{neural}:Mimi"),
        Component("dac", "The Descript audio codec from transformers", f"{neural}:Dac"),
        Component("xcodec2", "Xcodec2 from transformers: one codebook; needs torchaudio", f"{neural}:Xcodec2"),
    ]
