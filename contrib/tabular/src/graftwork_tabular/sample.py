"""Synthetic bicycle rentals, with a column of each kind."""

from __future__ import annotations

import csv
import math
import random
from datetime import date, timedelta
from pathlib import Path

from graftwork import Sample

_WEATHER = {"sun": 0.8, "cloud": 0.0, "rain": -1.5}
_NOTES = {"street festival": 1.5, "rail strike": 1.5, "road works": -1.0, "nothing special": 0.0}
_PLACES = ("in the old town", "by the river", "near the station", "at the park", "on the bridge")
_TIMES = ("today", "since Monday", "all week", "until late", "once more", "as announced", "this morning", "for now")


def write_sample(folder: Path, rows: int = 400) -> Sample:
    rng = random.Random(0)
    path = folder / "rentals.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["day", "hour", "temperature", "weather", "note", "demand"])
        for _ in range(rows):
            day, hour = date(2024, 1, 1) + timedelta(rng.randrange(366)), rng.randrange(24)
            temperature = round(rng.gauss(14, 8), 1)
            weather, event = rng.choice(list(_WEATHER)), rng.choice(list(_NOTES))
            score = 1.5 * math.cos((hour - 15) / 24 * math.tau) + (temperature - 14) / 8
            score += _WEATHER[weather] + _NOTES[event] + rng.gauss(0, 0.3)
            note = f"{event} {rng.choice(_PLACES)} {rng.choice(_TIMES)}"
            measured = temperature if rng.random() > 0.05 else ""
            writer.writerow([day, hour, measured, weather, note, "high" if score > 0 else "low"])
    days = [
        ("warm-afternoon", "2024-06-08", 15, 24.5, "sun", "street festival by the river"),
        ("wet-night", "2024-11-19", 3, 4.0, "rain", "road works near the station"),
    ]
    return Sample(
        path,
        settings={"task.target": "demand", "task.periods": {"hour": 24}, "train.epochs": 20},
        rows=[dict(zip(("id", "day", "hour", "temperature", "weather", "note"), day, strict=True)) for day in days],
    )
