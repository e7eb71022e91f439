"""What speech tasks share. This module only declares hooks; import the rest from the submodules.

corpus       recordings and transcripts, in their usual layouts
waves        decoding, resampling, wav files, and work on many clips at once
mels         log-mel spectrograms and their statistics
speakers     the table of speaker names
text         front ends from text to symbols
prompts      what is asked for at synthesis: text, speaker, sentences
vocoders     from mels back to sound
codecs       from sound to codes and back
pictures     spectrograms and alignments as PNG
checkpoints  other trainers' pickles, read without executing them
demo         a small corpus, spoken by espeak-ng
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graftwork import Component, hookimpl
from graftwork_audio import hookspecs

if TYPE_CHECKING:
    import pluggy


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
