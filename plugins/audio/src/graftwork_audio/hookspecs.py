"""The hooks by which other plugins add vocoders, codecs and layouts of corpora."""

from __future__ import annotations

from graftwork import Component, hookspec


@hookspec
def graftwork_vocoders() -> list[Component]:
    """Offer subclasses of `graftwork_audio.vocoders.Vocoder`, which users choose with `vocoder=NAME`.

    Called once per process, also for `--help`: import nothing heavy.
    """
    return []


@hookspec
def graftwork_codecs() -> list[Component]:
    """Offer subclasses of `graftwork_audio.codecs.base.Codec`, which users choose with `task.codec=NAME`.

    A hub name or a folder goes to the codec that has the name of the `model_type` in its config.json.
    Called once per process, also for `--help`: import nothing heavy.
    """
    return []


@hookspec
def graftwork_speech_layouts() -> list[Component]:
    """Offer subclasses of `graftwork_audio.layouts.Layout`, each a reader of one way to arrange a corpus.

    They are asked in order of `Component.rank`, highest first, whether they recognise `--data`. The built-in
    ones rank below 0, the default. Called once per process, also for `--help`: import nothing heavy.
    """
    return []
