"""From sound to codes and back. This module only declares hooks; the interface is in `codecs.base`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graftwork import Component, hookimpl
from graftwork_audio.codecs import hookspecs

if TYPE_CHECKING:
    import pluggy


@hookimpl
def graftwork_addhooks(manager: pluggy.PluginManager) -> None:
    manager.add_hookspecs(hookspecs)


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
