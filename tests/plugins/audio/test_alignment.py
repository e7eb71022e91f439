import random

import numpy as np
import pytest
import soundfile
from jobs.speech import RATE, say

from graftwork import UserError
from graftwork_audio.alignment import Aligner, Units
from graftwork_audio.text import FrontEnd


@pytest.mark.parametrize(
    ("kind", "spelling", "expected"),
    [
        ("ipa", "hˈaːɪ, ðɛɹ!", ["", "h", "aˈː", "ɪ", ",", "ð", "ɛ", "ɹ", "!"]),
        ("ipa", "a ; b", ["", "a", ";", "b", ""]),
        ("characters", '"a ˈb', ['"', "a", " ", "ˈ", "b", ""]),
    ],
)
def test_a_unit_is_a_sound_with_its_marks_or_a_pause(kind, spelling, expected):
    front_end = FrontEnd(kind, ["", *sorted(set(spelling))])
    assert [front_end.decode(unit) for unit in Units(front_end).of(spelling)] == expected


def test_the_aligner_finds_boundaries_and_pauses_that_it_was_never_told(tmp_path):
    units, rng = Units(FrontEnd("characters", ["", *" abcde"])), random.Random(0)
    clips, true_ends = [], []
    for number in range(30):
        letters = rng.sample("abcde", 5)
        text = "".join([*letters[:3], " ", *letters[3:]])
        parts = []
        for symbol in f" {text} ":
            if symbol == " ":
                parts.append(np.random.RandomState(number).normal(0, 0.003, rng.choice([0, 1200])))
            else:
                parts.append(say(symbol * rng.randint(1, 3), seed=number))
        soundfile.write(path := tmp_path / f"{number}.wav", np.concatenate(parts), RATE)
        clips.append((path, units.of(text)))
        true_ends.append(np.cumsum([len(part) for part in parts]) / RATE)

    aligner = Aligner.fit(units, clips)
    errors = np.abs(np.array([aligner.ends(*clip) for clip in clips]) - true_ends)
    assert errors.mean() < 0.02 and np.quantile(errors, 0.95) < 0.04  # an even pace is off by 0.08
    with pytest.raises(UserError, match="too many for so short a clip"):
        aligner.ends(clips[0][0], units.of("abc" * 20))
