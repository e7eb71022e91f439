"""A run's codes: their shape, precomputed ones from a row, and the codec that makes the others."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from graftwork import Assets, Example, UserError
from graftwork_audio.codecs.base import Codec, CodecRequest, make_codec, store_codec, stored_codec

MOST_CODEBOOKS = 64


@dataclass(frozen=True)
class Codebooks:
    count: int
    size: int

    def save(self, assets: Assets) -> None:
        assets.save("codebooks", asdict(self))

    @classmethod
    def load(cls, assets: Assets) -> Codebooks:
        return cls(**assets.load("codebooks"))


def ready_codes(given: Any, count: int | None, size: int | None) -> np.ndarray:
    """A list, a list per codebook, or the path of a .npy file of either -> [frames, codebooks]."""
    if isinstance(given, str):
        try:
            given = np.asarray(np.load(given, mmap_mode="r", allow_pickle=False)).tolist()
        except (OSError, ValueError, EOFError):
            raise UserError(f"{given} is missing, or is not a NumPy array. Save the codes with numpy.save.") from None
    while isinstance(given, list) and len(given) == 1 and isinstance(given[0], list):
        given = given[0]  # a batch of one, as codecs give it
    books = given if isinstance(given, list) and given and all(isinstance(b, list) for b in given) else [given]
    if not all(map(_is_whole, books)):
        raise UserError("the codes must be whole numbers: one list, or a list per codebook. Write them so.")
    if len(lengths := sorted(set(map(len, books)))) > 1:
        raise UserError(
            f"the codebooks are ragged, from {lengths[0]} to {lengths[-1]} codes. Give each one code for every frame."
        )
    if not lengths[0]:
        raise UserError("the codes are empty. Fill them in, or remove the row.")
    if len(books) != (count or min(len(books), MOST_CODEBOOKS)):
        expected = f"this run has {count}" if count else f"at most {MOST_CODEBOOKS} are possible"
        found = "1 codebook" if len(books) == 1 else f"{len(books)} codebooks"
        raise UserError(
            f"the codes have {found}, but {expected}. "
            "Give a list per codebook, [codebooks, frames], from the run's codec."
        )
    low, high = min(map(min, books)), max(map(max, books))
    if low < 0 or high >= (size or 2**31):
        raise UserError(
            f"the code {low if low < 0 else high} is out of range: codes go from 0 to {(size or 2**31) - 1}. "
            "Check task.codebook_size, and which codec made them."
        )
    return np.array(books, np.int64).T


def _is_whole(book: Any) -> bool:
    """17.0 counts: data frames and float arrays write codes so."""
    if not isinstance(book, list):
        return False
    kinds = set(map(type, book))
    return kinds <= {int} or (kinds <= {int, float} and all(code % 1 == 0 for code in book))


def fit_codes(
    assets: Assets,
    settings: Any,
    examples: Iterable[Example],
    known_base: bool = False,
    kmeans_codebooks: int | None = None,
    usual_codec: str | None = None,
) -> Codebooks:
    """Choose the run's codebooks and codec, keeping the base model's. `known_base`: it was trained on codes."""
    inherited = Codebooks.load(assets) if "codebooks" in assets else None
    if inherited and settings.codebook_size not in (None, inherited.size):
        raise UserError(f"task.codebook_size: the base model has {inherited.size:,} codes in a codebook. Leave it out.")
    if inherited and (name := stored_codec(assets)):
        if settings.codec and os.path.normpath(settings.codec) != os.path.normpath(name):
            raise UserError(
                f"task.codec={settings.codec}: the base model has learned the codes of {name}. Leave it out."
            )
        return inherited

    counts: Counter[int] = Counter()
    places: dict[str, str] = {}  # the first row of each kind
    for example in examples:
        places.setdefault("codes" if "codes" in example.values else "audio", example.place)
        if "codes" in example.values:
            counts[example.values["codebooks"]] += 1
    asked = None if settings.codebooks is None else max(1, settings.codebooks)
    count = inherited.count if inherited else asked or next((each for each, _ in counts.most_common(1)), None)
    size = inherited.size if inherited else settings.codebook_size

    if settings.codec is None and "audio" not in places:
        if count is None or size is None:
            raise UserError(
                f"{places.get('codes', '--data')}: precomputed codes do not show the size of their codebook. "
                "Set task.codebook_size, or name their codec with task.codec."
            )
        codebooks = Codebooks(count, size)
    else:
        name = settings.codec or usual_codec or ("kmeans-pitch" if settings.is_aligned else "kmeans")
        if name in ("kmeans", "kmeans-pitch"):
            count = count or kmeans_codebooks
        codec = make_codec(CodecRequest(name, count, size, settings.mel), examples, assets)
        if codec.fitted and (inherited or known_base or "codes" in places):
            whose = "the base model has learned" if inherited or known_base else f"{places['codes']} has"
            raise UserError(
                f"task.codec: {whose} codes that a newly fitted {name} codec would not match. "
                "Name the codec that made them, or give every row precomputed codes."
            )
        store_codec(codec, name, assets)
        codebooks = Codebooks(codec.codebooks, codec.size)
    codebooks.save(assets)
    return codebooks


def encode_takes(codec: Codec, clips: Sequence[np.ndarray], takes: int) -> list[np.ndarray]:
    """For each clip [frames, takes, codebooks]. Begun a fraction of a frame later, the same sound has other codes."""
    shifts = [codec.hop * take // takes for take in range(takes)]
    shifted = []
    for samples in clips:
        padded = np.pad(samples, (0, codec.hop), "reflect")
        shifted += [padded[shift : shift + len(samples)] for shift in shifts]
    codes = codec.encode_batch(shifted)
    return [np.stack(codes[start : start + takes], 1) for start in range(0, len(codes), takes)]


def frame_places(ends: np.ndarray, frames: int, takes: int) -> np.ndarray:
    """Where each unit ends, counted in frames [units] -> the unit in the middle of each frame [frames, takes]"""
    middles = np.arange(frames)[:, None] + 0.5 + np.arange(takes) / takes
    places = np.searchsorted(ends[:-1], middles, "right")
    places[0] = 0  # speaking always starts on the opening pause
    return places


def unigram_entropy(codes: np.ndarray) -> float:
    """[frames, codebooks] -> the nats that a code costs a model that knows only how common each is."""
    shares = [np.unique(book, return_counts=True)[1] / len(book) for book in codes.T]
    return float(np.mean([-(share * np.log(share)).sum() for share in shares]))
