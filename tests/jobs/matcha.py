from jobs.speech import write_corpus

from graftwork import Sample

TINY = {
    "task.encoder_width": 16,
    "task.encoder_feed_forward": 16,
    "task.encoder_layers": 1,
    "task.duration_width": 8,
    "task.speaker_width": 8,
    "task.refiner_layers": 1,
    "task.refiner_width": 16,
    "task.decoder_layers": 1,
    "task.decoder_width": 16,
    "task.decoder_middle": 0,
    "task.decoder_head_width": 8,
    "task.mel.bins": 16,
    "task.out_size": 24,
    "task.samples": 0,
    "schedule.warmup": 0,
    "train.batch_size": 8,
}


def job(folder):
    rows = [{"text": "abba", "speaker": "ann"}, {"text": "cede", "speaker": "bob"}, {"text": "a", "speaker": "ann"}]
    return Sample(write_corpus(folder), preset="small", settings=TINY, rows=rows)
