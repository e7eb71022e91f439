"""Which part of a recording belongs to which sound of its text."""

from graftwork_audio.alignment.aligner import Aligner
from graftwork_audio.alignment.search import best_durations
from graftwork_audio.alignment.units import Units

__all__ = ["Aligner", "Units", "best_durations"]
