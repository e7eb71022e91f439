"""Settings that go together."""

from typing import Any

LJSPEECH: dict[str, Any] = {
    "task.mel.sample_rate": 22050,
    "task.mel.hop": 256,
    "task.mel.fft": 1024,
    "task.mel.bins": 80,
    "optimizer": "adam",
    "optimizer.lr": 1e-4,
    "schedule": "constant",
    "train.batch_size": 32,
    "train.micro_batch_size": "auto",
    "train.clip_norm": 5.0,
    "train.epochs": 1000,
}
"""Matcha-TTS's own settings, except for the length: the original trains until it is stopped."""

SMALL: dict[str, Any] = {
    "task.front_end": "characters",
    **{f"task.mel.{name}": None for name in ("sample_rate", "hop", "fft", "bins")},
    "task.shortcut": True,
    "task.encoder_width": 96,
    "task.encoder_feed_forward": 192,
    "task.encoder_layers": 2,
    "task.duration_width": 64,
    "task.speaker_width": 32,
    # The refiner makes the words, so the flow only adds fine detail, and a narrow decoder with short windows is enough.
    "task.refiner_layers": 4,
    "task.pitch": True,
    "task.decoder_width": 64,
    "task.decoder_middle": 0,
    "task.decoder_layers": 0,
    "task.decoder_head_width": 32,
    "task.out_size": 64,
    # With a constant learning rate and averaged weights, the run can be stopped at any time.
    "optimizer.lr": 2e-3,
    "schedule.warmup": 100,
    "train.average": 0.998,
    "train.clip_norm": 1.0,
    "train.batch_size": 8,
    "train.cpu_precision": "fp32",  # at this width, casting costs more than bf16 saves
    "train.steps": 20_000,
    "train.evaluate_every": 500,
    "train.log_every": 50,
}

ADAPTER: dict[str, Any] = {"optimizer.lr": 1e-3}

DEMO: dict[str, Any] = {"train.steps": 400, "train.batch_size": 8, "train.evaluate_every": 200}
