"""docs/recipes/whisper.py on a tiny Whisper, and the export of transformers models that take no text."""

from pathlib import Path

import numpy as np
import peft
import pytest
import soundfile
import torch
import torch.nn.functional as F
import toy
import transformers
from tiny_whisper import write_whisper, write_whisper_corpus

import graftwork
from graftwork import UserError
from graftwork.testing import check_task
from graftwork_hf import TransformersExporter

RECIPE = Path(__file__).parents[1] / "docs/recipes/whisper.py"
SETTINGS = {"adapter.rank": 2, "train.holdout": 0.25, "optimizer.lr": 0.01}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_whisper_corpus(tmp_path_factory.mktemp("corpus"))


def test_it_keeps_the_contract(base, corpus):
    rows = [{"audio": str(corpus.parent / "0.wav")}]
    check_task(graftwork.register(RECIPE), data=corpus, base=base, settings=SETTINGS, rows=rows)


def test_both_exports_transcribe_as_the_run_does(base, corpus, tmp_path):
    settings = SETTINGS | {"train.steps": 5, "task.language": "de", "train.precision": "bf16"}
    graftwork.train(graftwork.register(RECIPE), corpus, base=base, out=tmp_path / "run", settings=settings)
    run = graftwork.load(tmp_path / "run", checkpoint="last")
    run.export("transformers", tmp_path / "whole")
    run.export("peft", tmp_path / "adapter", {"base_model": str(base)})

    samples, _ = soundfile.read(corpus.parent / "0.wav")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "adapter")
    features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    inputs = {"input_features": features, "decoder_input_ids": torch.arange(5)[None]}
    whole = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(tmp_path / "whole")
    trained = run.model(**inputs).logits
    for exported in (whole, peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")):
        torch.testing.assert_close(exported(**inputs).logits, trained, atol=1e-4, rtol=0)
    assert (type(whole).from_pretrained(base)(**inputs).logits - trained).abs().max() > 0.01
    (output,) = run.predict([{"audio": str(corpus.parent / "0.wav")}])
    assert whole.generation_config.language == "de"
    assert output.values["text"] == processor.decode(whole.generate(features)[0], skip_special_tokens=True).strip()


class Classifies(toy.Toy):
    """A vision transformer with a new head."""

    def build(self):
        return transformers.ViTForImageClassification.from_pretrained(self.base.name, num_labels=3)

    def fresh(self, model):
        return {"classifier.weight": 0, "classifier.bias": 0}

    def adapter_targets(self, model):
        return [name for name, layer in model.vit.named_modules(prefix="vit") if isinstance(layer, torch.nn.Linear)]

    def counts(self, batch):
        return {}

    def loss(self, model, batch, step):
        shares = batch[2]
        logits = model(shares[:, None, None, None].expand(-1, 3, 8, 8)).logits
        return F.cross_entropy(logits, (shares > 0.5).long(), reduction="none")

    def penalty(self, model):
        return None

    def exporters(self):
        return {"transformers": TransformersExporter()}


class GivesInputs(Classifies):
    def exporters(self):
        processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
        image = np.arange(300, dtype=np.uint8).reshape(10, 10, 3)
        return {
            "transformers": TransformersExporter(
                processor=processor, inputs=lambda processor: processor(image, return_tensors="pt")
            )
        }


@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_an_image_model_exports_on_the_tasks_inputs_and_asks_for_them(format, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(image_size=8, patch_size=4, **sizes)).save_pretrained(tmp_path / "vit")
    data, settings = toy.write_words(tmp_path / "words.jsonl", 10), ["adapter=lora", "train.steps=3", "train.holdout=0"]
    with_inputs, without = (
        graftwork.train(task, data, base=tmp_path / "vit", out=tmp_path / task.__name__, settings=settings)
        for task in (GivesInputs, Classifies)
    )
    assert with_inputs.export(format, tmp_path / "export") < 1e-5
    assert (tmp_path / "export/preprocessor_config.json").is_file()
    with pytest.raises(UserError, match="takes pixel_values, so the task must provide inputs"):
        without.export(format, tmp_path / "refused")
