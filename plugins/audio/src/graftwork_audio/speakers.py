"""Speakers are names, also when they look like numbers."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from graftwork import Assets, Dataset, Example, UserError

__all__ = ["Speakers"]

_MAX_LISTED = 120


class Speakers:
    """The run's speakers, in the order of their rows in the model. Empty where the corpus names none."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._rows = {name: row for row, name in enumerate(self.names)}

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def load(cls, assets: Assets) -> Speakers:
        return cls(assets.load("speakers")["names"])

    def store(self, assets: Assets) -> None:
        assets.save("speakers", {"names": self.names})

    @classmethod
    def fit(cls, assets: Assets, examples: Iterable[Example]) -> Speakers:
        """For `Task.fit`: store the corpus's speakers, after those of the base model."""
        known = cls.load(assets).names if "speakers" in assets else []
        named = {example.values["speaker"] for example in examples}
        if named == {""} and len(known) > 1:
            raise UserError(
                f"--data: it names no speaker, and the base model has {len(known):,}. "
                "Give the voice a name, new or known: "
                "put its clips in a subfolder of that name, or add a column speaker."
            )
        speakers = cls(known + sorted(named - {"", *known}))
        speakers.store(assets)
        return speakers

    def index(self, name: str) -> int:
        """The speaker's row, or a `UserError` without a place. With at most one speaker, no name gives row 0."""
        name = unicodedata.normalize("NFC", name)
        if name in self._rows:
            return self._rows[name]
        if not name and len(self) < 2:
            return 0
        if not self.names:
            raise UserError(f'the speaker "{name}" is unknown: the training data named no speakers. Leave it out.')
        cause = f'the speaker "{name}" is not in the training data' if name else "no speaker is given"
        raise UserError(f"{cause}. Name one of: {self._first_names(_MAX_LISTED)}.")

    def _first_names(self, count: int) -> str:
        more = f", and {len(self) - count:,} more" if len(self) > count else ""
        return ", ".join(self.names[:count]) + more

    def of_example(self, example: Example) -> int:
        """For `Task.prepare`: like `index`, with advice for a validation speaker that training lacks."""
        name = example.values["speaker"]
        if name and name not in self._rows:
            known = self._first_names(10) or "no names"
            raise UserError(
                f'the speaker "{name}" is not in the training data, which has {known}. Correct the name, '
                "train on some clips of that voice, or set task.ignore_speakers=true."
            )
        return self.index(name)

    def describe(self, dataset: Dataset) -> list[str]:
        """For `Task.describe`: time per speaker, from the items' numbers `speaker` (a row here) and `seconds`."""
        seconds = dataset.column("seconds")
        lines = [f"Audio: {spoken_time(seconds.sum())}, in clips of {seconds.min():.2f} to {seconds.max():.2f} s"]
        if self.names:
            totals: Counter[str] = Counter()
            for row, length in zip(dataset.column("speaker").tolist(), seconds.tolist(), strict=True):
                totals[self.names[row]] += length
            shown = ", ".join(f"{name} {spoken_time(total)}" for name, total in totals.most_common(12))
            if len(totals) > 12:
                shown += f", and {len(totals) - 12:,} more, down to {spoken_time(min(totals.values()))}"
            lines.append(f"Speakers: {shown}")
        return lines


def spoken_time(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.2f} hours"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"
