"""Fine-tune Whisper for speech recognition, with LoRA. Needs `graftwork install "lora[peft]" "audio[judge]"`."""

import functools

import jiwer
import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSpeechSeq2Seq
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

import graftwork
from graftwork import Evaluation, Monitor, Output, Problem, Sample, Sum, UserError, setting
from graftwork_audio.corpus import FORMATS, CorpusSettings, read_corpus
from graftwork_audio.demo import demo_corpus
from graftwork_audio.prompts import located
from graftwork_audio.waves import load_audio
from graftwork_hf import TransformersExporter, load_config, load_model, load_processor, pin_revision, quiet

SAMPLE_RATE = 16_000
IGNORED = -100


class Whisper(graftwork.Task):
    class Settings(CorpusSettings):
        language: str = setting("en", "The language that is spoken, as Whisper names it: en, de, zh.")
        dropout: float | None = setting(None, "Overrides the model's dropout. By default it is unchanged.", ge=0, lt=1)

    formats = FORMATS
    needs_base = True
    defaults = {"adapter": "lora", "optimizer.lr": 1e-5, "schedule": "linear", "train.batch_size": 8, "train.epochs": 3}
    adapter_defaults = {"optimizer.lr": 5e-4}
    monitor = Monitor("wer", "min")
    file_fields = ("audio",)

    @classmethod
    def pin_base(cls, name):
        return pin_revision(name)

    @functools.cached_property
    def config(self):
        config = load_config(self.base)
        if config.model_type != "whisper":
            raise UserError(f"--base: this is a {config.model_type} model. Give one such as openai/whisper-small.")
        return config

    @functools.cached_property
    def prompt(self):
        """What to tell a multilingual model. The English-only ones have a smaller vocabulary, and take nothing."""
        return {"language": self.settings.language, "task": "transcribe"} if self.config.vocab_size != 51864 else {}

    @functools.cached_property
    def processor(self):
        prompt, processor = self.prompt, load_processor(self.base)
        try:
            processor.tokenizer.set_prefix_tokens(**prompt)
        except ValueError:
            raise UserError(f"task.language: Whisper has no language {prompt['language']!r}. Try en or de.") from None
        return processor

    def read(self, source):
        return read_corpus(source, self.settings)

    def prepare(self, examples):
        tokenizer = self.processor.tokenizer
        for example in examples:
            # Whisper writes a space before its first word. A transcript that spells a special token stays text.
            ids = tokenizer(" " + example.values["text"], split_special_tokens=True).input_ids
            try:
                if len(ids) > self.config.max_target_positions:
                    raise UserError("the transcript is longer than Whisper can write. Cut the clip.")
                yield {"samples": self.samples(example.values["audio"]), "ids": ids, "text": example.values["text"]}
            except UserError as error:
                yield Problem(example.place, error.cause)

    def samples(self, path):
        samples = load_audio(path, SAMPLE_RATE)
        if len(samples) > self.processor.feature_extractor.n_samples:
            raise UserError("the clip is longer than Whisper's window of 30 seconds. Cut it with `graftwork cut`.")
        return samples

    def build(self):
        model = load_model(AutoModelForSpeechSeq2Seq, self.base, self.settings.dropout)
        model.config.apply_spec_augment = False  # its masks would depend on how the batch is divided
        model.get_encoder().embed_positions.requires_grad_(False)
        model.generation_config.update(forced_decoder_ids=None)
        for name, value in self.prompt.items():  # stored with the model, so that an export speaks the same language
            setattr(model.generation_config, name, value)
        return model

    def adapter_targets(self, model):
        return ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]

    def collate(self, items, dataset):
        ids = [torch.tensor(item["ids"], dtype=torch.long) for item in items]
        labels = pad_sequence([each[1:] for each in ids], batch_first=True, padding_value=IGNORED)
        labels[:, : len(self.processor.tokenizer.prefix_tokens) - 1] = IGNORED  # the prompt is given, not predicted
        return {
            "features": features_of(self.processor, [item["samples"] for item in items]),
            "ids": pad_sequence([each[:-1] for each in ids], batch_first=True),
            "labels": labels,
        }

    def counts(self, batch):
        return {"loss": int((batch["labels"] != IGNORED).sum())}

    def loss(self, model, batch, step):
        logits = model(input_features=batch["features"], decoder_input_ids=batch["ids"], use_cache=False).logits
        total = F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="sum")
        return {"loss": Sum(total)}

    def transcribe(self, model, samples):
        with quiet():
            ids = model.generate(features_of(self.processor, [samples]).to(self.device), synced_gpus=False)
            return self.processor.tokenizer.decode(ids[0], skip_special_tokens=True).strip()

    def evaluate(self, model, dataset, context):
        heard = [self.transcribe(model, dataset[index]["samples"]) for index in context.share(len(dataset))]
        normalise = BasicTextNormalizer()
        heard = [normalise(text) for part in context.gather(heard) for text in part]
        said = [normalise(dataset[index]["text"]) for index in range(len(dataset))]
        return Evaluation({"wer": jiwer.wer(said, heard)})

    def predict(self, model, rows, options):
        for row in rows:
            if not row.text("audio"):
                raise UserError("the row names no recording. Give its path in the field audio.", place=row.place)
            with located(row.place):
                samples = self.samples(row.text("audio"))
            yield Output({"text": self.transcribe(model, samples)})

    def exporters(self):
        def inputs(processor):
            tone = np.sin(np.arange(SAMPLE_RATE, dtype=np.float32) / 10)
            ids = torch.tensor([processor.tokenizer.encode(" One, two.")])
            return {"input_features": features_of(processor, [tone]), "decoder_input_ids": ids}

        return {"transformers": TransformersExporter(processor=self.processor, inputs=inputs)}

    @classmethod
    def sample(cls, folder):
        rows = [{"audio": str(folder / f"wavs/{word}-low-150.wav")} for word in ("red", "yellow")]
        settings = {"train.steps": 10, "train.batch_size": 2}
        return Sample(demo_corpus(folder), "openai/whisper-tiny", settings=settings, rows=rows)


@torch.autocast("cpu", enabled=False)  # the extractor fails in bf16
def features_of(processor, clips):
    """Log-mel spectrograms [clips, mel bins, frames]. Whisper's encoder always takes a whole window."""
    return processor.feature_extractor(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
