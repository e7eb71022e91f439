"""A run's codebooks: reading precomputed codes, choosing the codec, and encoding clips."""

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


def read_codes(given: Any, count: int | None, size: int | None) -> np.ndarray:
    """A list, a list per codebook, or the path of a .npy file of either -> [frames, codebooks]."""
    if isinstance(given, str):
        try:
            given = np.asarray(np.load(given, mmap_mode="r", allow_pickle=False)).tolist()
        except (OSError, ValueError, EOFError):
            raise UserError(f"{given} is missing, or is not a NumPy array. Save the codes with numpy.save.") from None
    while isinstance(given, list) and len(given) == 1 and isinstance(given[0], list):
        given = given[0]  # a batch of one, as codecs give it
    books = given if isinstance(given, list) and given and all(isinstance(b, list) for b in given) else [given]
    if not all(map(_are_integers, books)):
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


def _are_integers(book: Any) -> bool:
    """17.0 counts as an integer, because data frames and float arrays store codes that way."""
    if not isinstance(book, list):
        return False
    kinds = set(map(type, book))
    return kinds <= {int} or (kinds <= {int, float} and all(code % 1 == 0 for code in book))


def fit_codes(
    assets: Assets,
    settings: Any,
    examples: Iterable[Example],
    base_knows_codes: bool = False,
    kmeans_codebooks: int | None = None,
    default_codec: str | None = None,
) -> Codebooks:
    """Choose the run's codebooks and codec. If the base model has them, they are kept."""
    inherited = Codebooks.load(assets) if "codebooks" in assets else None
    if inherited and settings.codebook_size not in (None, inherited.size):
        raise UserError(f"task.codebook_size: the base model has {inherited.size:,} codes in a codebook. Leave it out.")
    if inherited and (name := stored_codec(assets)):
        if settings.codec and os.path.normpath(settings.codec) != os.path.normpath(name):
            raise UserError(
                f"task.codec={settings.codec}: the base model has learned the codes of {name}. Leave it out."
            )
        return inherited

    counts: Counter[int] = Counter()  # how many rows of precomputed codes have each number of codebooks
    places: dict[str, str] = {}  # the first row with codes, and the first with audio
    for example in examples:
        places.setdefault("codes" if "codes" in example.values else "audio", example.place)
        if "codes" in example.values:
            counts[example.values["codebooks"]] += 1
    count = settings.codes_in_frame or max(counts, key=counts.__getitem__, default=None)
    size = settings.codebook_size
    if inherited:
        count, size, base_knows_codes = inherited.count, inherited.size, True

    if settings.codec is None and "audio" not in places:
        if count is None or size is None:
            raise UserError(
                f"{places.get('codes', '--data')}: precomputed codes do not show the size of their codebook. "
                "Set task.codebook_size, or name their codec with task.codec."
            )
        codebooks = Codebooks(count, size)
    else:
        name = settings.codec or default_codec or ("kmeans-pitch" if settings.is_aligned else "kmeans")
        if name in ("kmeans", "kmeans-pitch"):
            count = count or kmeans_codebooks
        codec = make_codec(CodecRequest(name, count, size, settings.mel), examples, assets)
        if codec.fitted and (base_knows_codes or "codes" in places):
            whose = "the base model has learned" if base_knows_codes else f"{places['codes']} has"
            raise UserError(
                f"task.codec: {whose} codes that a newly fitted {name} codec would not match. "
                "Name the codec that made them, or give every row precomputed codes."
            )
        store_codec(codec, name, assets)
        codebooks = Codebooks(codec.codebooks, codec.size)
    codebooks.save(assets)
    return codebooks


def encode_takes(codec: Codec, clips: Sequence[np.ndarray], takes: int) -> list[np.ndarray]:
    """Encode each clip `takes` times, a fraction of a frame apart, which gives different codes for the same sound.

    Returns [frames, takes, codebooks] for each clip.
    """
    shifts = [codec.hop * take // takes for take in range(takes)]
    shifted = []
    for samples in clips:
        padded = np.pad(samples, (0, codec.hop), "reflect")
        shifted += [padded[shift : shift + len(samples)] for shift in shifts]
    codes = codec.encode_batch(shifted)
    return [np.stack(codes[start : start + takes], 1) for start in range(0, len(codes), takes)]


def units_of_frames(ends: np.ndarray, frames: int, takes: int) -> np.ndarray:
    """Where each unit ends, counted in frames [units] -> the unit in the middle of each frame [frames, takes]"""
    middles = np.arange(frames)[:, None] + 0.5 + np.arange(takes) / takes
    places = np.searchsorted(ends[:-1], middles, "right")
    places[0] = 0  # synthesis always starts on the opening pause
    return places


def unigram_entropy(codes: np.ndarray) -> float:
    """[frames, codebooks] -> the loss, in nats, of a model that knows only how common each code is."""
    shares = [np.unique(book, return_counts=True)[1] / len(book) for book in codes.T]
    return float(np.mean([-(share * np.log(share)).sum() for share in shares]))
