"""A tiny dual-AR job, on tones."""

from jobs.speech import write_corpus

from graftwork import Sample

MODEL = {"task.width": 16, "task.layers": 2, "task.heads": 2, "task.kv_heads": 1, "task.feed_forward": 24}


def job(folder):
    codec = {"task.codebooks": 2, "task.codebook_size": 8, "task.takes": 2, "task.mel.bins": 16, "task.mel.hop": 256}
    rest = {"task.max_length": 48, "task.frame_dropout": 0.1, "task.samples": 1, "schedule.warmup": 0}
    return Sample(
        write_corpus(folder),
        settings=MODEL | codec | rest | {"optimizer.lr": 1e-2, "train.batch_size": 6},
        rows=[{"text": "abc", "speaker": "ann"}, {"text": "edcbaa", "speaker": "bob"}],
    )
