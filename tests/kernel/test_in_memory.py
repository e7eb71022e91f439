"""Data given from Python gives what its file gives."""

import json
import re
import shutil

import datasets
import jobs
import numpy as np
import pandas
import PIL.Image
import pyarrow
import pytest
import torch
from runs import assert_same_curve, assert_same_run, lines
from torch import nn
from toy import Toy

import graftwork
from graftwork import Example, Output, Source, UserError

FORMS = {
    "list": list,
    "DataFrame": pandas.DataFrame,
    "Dataset": datasets.Dataset.from_list,
    "Dataset for torch": lambda rows: datasets.Dataset.from_list(rows).with_format("torch"),
    "Arrow": pyarrow.Table.from_pylist,
    "torch": lambda rows: torch.utils.data.Subset(rows, range(len(rows))),
}


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fields(data, **options):
    return [dict(record) for record in Source(data).records(**options)]


@pytest.mark.parametrize("form", FORMS)
def test_it_trains_evaluates_and_predicts_as_its_file_does(form, train, words):
    data = FORMS[form](rows_in(words))
    ours, theirs = train("memory", data=data), train("file")
    assert_same_run(ours, theirs)
    assert ours.manifest()["data"]["fingerprint"] == theirs.manifest()["data"]["fingerprint"]
    assert graftwork.check("toy", data, data_only=True) == graftwork.check("toy", words, data_only=True)
    assert ours.evaluate(data) == theirs.evaluate(words)
    assert len(ours.dataset(data, "train")) == 41
    assert ours.predict(data) == theirs.predict([row["text"] for row in rows_in(words)])


@pytest.mark.parametrize("task", jobs.TASKS)
def test_every_task_has_the_losses_of_the_file(task, tmp_path, monkeypatch):
    job, rows = jobs.arguments(task, tmp_path)
    job = jobs.changed(job, {"train.steps": 2, "train.evaluate_every": 0})
    monkeypatch.chdir(tmp_path)  # a clip's path counts from here
    if task == "tabular":
        frame = pandas.read_csv(job["data"])
    elif task in ("retrieval", "rerank", "static", "chat", "dpo"):
        frame = pandas.DataFrame(rows_in(job["data"]))
    else:
        frame = pandas.read_csv(job["data"], sep="|", names=["audio", "speaker", "text"])
    theirs, ours = graftwork.train(**job, out="file"), graftwork.train(**job | {"data": frame}, out="memory")
    assert_same_run(ours, theirs)
    records = frame.to_dict("records")
    for data in (records, datasets.Dataset.from_pandas(frame)):
        found = graftwork.check(**job | {"data": data}, data_only=True)
        assert found["fingerprint"] == theirs.manifest()["data"]["fingerprint"]
    if task in ("tabular", "retrieval"):
        assert ours.predict(pandas.DataFrame(rows)) == theirs.predict(rows)
        assert ours.evaluate(frame) == theirs.evaluate(job["data"])


def test_a_dataset_dict_has_the_splits_and_classes_of_its_folder(tmp_path):
    features = datasets.Features({"x": datasets.Value("float64"), "label": datasets.ClassLabel(num_classes=40)})
    splits = {
        name: datasets.Dataset.from_dict({"x": [n / 7 for n in range(count)], "label": list(range(40)) * (count // 40)})
        for name, count in (("train", 120), ("validation", 40), ("test", 80))
    }
    data = datasets.DatasetDict(splits).cast(features)
    data.save_to_disk(tmp_path / "saved")
    found = graftwork.check("tabular", data, data_only=True)
    assert found == graftwork.check("tabular", tmp_path / "saved", data_only=True)
    assert found["examples"] == {"train": 120, "val": 40, "test": 80, "total": 240}
    run = graftwork.train("tabular", data, out=tmp_path / "run", settings=["train.steps=1"])
    assert len(run.predict(data["test"])[0].values["probabilities"]) == 40
    with pytest.raises(UserError, match=r"several splits \(train, validation, test\)"):
        run.predict(data)


def test_an_index_is_built_from_documents_in_memory(tmp_path):
    from graftwork_retrieval import build_index

    job, _ = jobs.arguments("retrieval", tmp_path)
    pairs = pandas.DataFrame(rows_in(job["data"]))
    run = graftwork.train(**jobs.changed(job, {"train.steps": 0}) | {"data": pairs}, out=tmp_path / "run").path
    texts = ["abc def", "ghi", "jkl abc"]
    documents = pandas.DataFrame({"id": [1, 2, 3], "text": texts})
    documents.to_csv(tmp_path / "documents.csv", index=False)
    built = []
    for number, data in enumerate([tmp_path / "documents.csv", documents, texts, documents.set_index("id")]):
        build_index(run, data, out := tmp_path / f"index-{number}", hybrid=True, val=pairs)
        stored = [(row["id"], row["text"]) for row in rows_in(out / "documents.jsonl")]
        built.append((stored, next(out.glob("vectors*")).read_bytes()))
    assert built[1:] == built[:1] * 3


def test_cells_are_what_a_file_would_hold(tmp_path):
    frame = pandas.DataFrame(
        {
            "Mixed Bag": ["007", 7, None],
            "count": pandas.array([1, None, 3], dtype="Int64"),
            "texts": [np.array(["a", "b"]), np.array([], object), float("nan")],
            0: [tmp_path, np.float32(0.5), pandas.NaT],
        },
        index=[5, 3, 3],
    )
    assert fields(frame) == [
        {"mixed_bag": "007", "count": 1, "texts": ["a", "b"], "0": str(tmp_path)},
        {"mixed_bag": 7, "count": None, "texts": [], "0": 0.5},
        {"mixed_bag": None, "count": 3, "texts": None, "0": None},
    ]
    assert fields(pandas.Series(["b", "a"], index=[1, 0])) == [{"text": "b"}, {"text": "a"}]
    assert fields([("a", 1)], columns=["text", "label"]) == [{"text": "a", "label": 1}]
    assert Source([{"a": 1}, {"b": 2}]).records().columns == ["a", "b"]
    shouted = datasets.Dataset.from_dict({"text": ["a", "b"]}).select([1])
    assert fields(shouted) == [{"text": "b"}]
    assert fields(shouted.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})) == [{"text": "B"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "<data>: it holds no rows"),
        ((row for row in [{"text": "a"}]), "a generator has no rows .* list"),
        (torch.utils.data.ChainDataset([]), "a ChainDataset has no rows"),
        (torch.utils.data.DataLoader([1]), r"DataLoader, its \.dataset"),
        ({"text": ["a"], "share": [1]}, r"give pandas\.DataFrame\(data\)"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), 'Two columns are named "text"'),
        ([{"text": "a", "share": 1}, {"text": " ", "share": 0}], "<data>:2: the text is empty"),
        ({"train": [{"text": "a", "share": 1}], "test": [{"text": "", "share": 0}]}, r"<data>\[test\]:1: the text"),
    ],
)
def test_what_cannot_be_read_is_named(data, message, train, tmp_path):
    with pytest.raises(UserError, match=message):
        train("run", data=data)
    assert not (tmp_path / "run").exists()


def test_resume_takes_the_data_again_and_says_so_without_it(train, words, tmp_path, capsys):
    rows = rows_in(words)
    given = {"data": rows[:35], "val": pandas.DataFrame(rows[35:])}
    whole, run = (
        train("whole", "train.epochs=2", **given),
        train("run", "train.epochs=2", "train.minutes=1e-9", **given),
    )
    again = f"graftwork.resume({str(run.path)!r}, data=…, val=…)"
    assert f"Continue with: {again}" in capsys.readouterr().err
    for partly in ({}, {"data": rows[:35]}):
        with pytest.raises(UserError, match=re.escape(again)):
            graftwork.resume(run.path, **partly)
    with pytest.raises(UserError, match="<data>: this data differs"):
        graftwork.resume(run.path, **given | {"data": rows[1:35]})
    assert_same_run(graftwork.resume(run.path, **given), whole)


def test_a_change_in_place_is_never_answered_from_the_cache(train, words):
    rows = rows_in(words)
    before = train("before", data=rows)
    for row in rows:
        row["share"] += 1
    assert lines(train("after", data=rows))[0]["loss"] != lines(before)[0]["loss"]
    with pytest.raises(UserError, match="differs"):
        graftwork.resume(before.path, data=rows, settings=["train.epochs=2"])


def test_two_processes(train, words):
    settings = ("task.dropout=0", "train.steps=3")
    assert_same_curve(train("two", *settings, "train.processes=2", data=rows_in(words)), train("one", *settings))


def test_a_class_that_workers_could_not_import_is_named_before_any_starts(train):
    class Cell(Toy):
        pass

    with pytest.raises(UserError, match=r"train\.processes=2: other processes cannot import Cell"):
        train("run", "train.processes=2", task=Cell)


class Pictures(torch.utils.data.Dataset):
    def __init__(self, form):
        self.pixels, self.form = np.random.RandomState(0).randint(0, 256, (24, 20, 20), np.uint8), form

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.form(self.pixels[index]), index % 2


class Classifier(graftwork.Task):
    defaults = {"train.batch_size": 8, "train.log_every": 1, "train.holdout": 0, "train.precision": "fp32"}

    def read(self, source):
        for row in source.records(columns=["image", "label"]):
            yield Example(dict(row), row.place)

    def build(self):
        return nn.Sequential(nn.Flatten(), nn.Linear(400, 2))

    def loss(self, model, batch, step):
        return nn.functional.cross_entropy(model(batch["image"] / 255), batch["label"], reduction="none")

    def predict(self, model, rows, options):
        return [Output({"sum": int(np.asarray(row["0"]).sum())}) for row in rows]


class Walking(Classifier):
    def read(self, source):
        for image, label in source.data:
            yield Example({"image": image, "label": label})


def test_a_torch_dataset_of_arrays_tensors_or_pictures(train):
    first = train("arrays", task=Classifier, data=Pictures(np.array))
    pixels = torch.from_numpy(Pictures(None).pixels)
    tensors = torch.utils.data.TensorDataset(pixels, torch.arange(24) % 2)
    for name, data in {"tensors": tensors, "pictures": Pictures(PIL.Image.fromarray)}.items():
        for task in (Classifier, Walking):
            run = train(name, task=task, data=data)
            assert_same_run(run, first)
            assert [output.values["sum"] for output in run.predict(data)] == pixels.sum((1, 2)).tolist()
            shutil.rmtree(run.path)
    pixels[3, 4, 5] += 1
    assert (
        graftwork.check(Classifier, tensors, data_only=True)["fingerprint"] != first.manifest()["data"]["fingerprint"]
    )


def test_a_row_of_a_tensor_is_spooled_without_the_others(tmp_path):
    from graftwork.data.in_memory import as_data
    from graftwork.prepared.reading import Reading

    pixels = torch.rand(200, 20, 20)
    Reading(Walking(None, None, None), as_data(torch.utils.data.TensorDataset(pixels, pixels[:, 0, 0])), None, tmp_path)
    assert (tmp_path / "0.spool").stat().st_size < 2 * pixels.nbytes


def test_random_transforms_are_named_and_repeat_on_resume(train, capsys):
    data = Pictures(lambda pixels: torch.from_numpy(pixels) + torch.rand(()))
    whole = train("whole", "train.steps=4", task=Classifier, data=data)
    assert "Move random transforms into the task's `augment`" in capsys.readouterr().err
    torch.manual_seed(5)
    run = train("run", "train.steps=2", task=Classifier, data=data)
    assert_same_run(graftwork.resume(run.path, data=data, settings=["train.steps=4"]), whole)


def test_a_task_that_reads_lines_asks_for_a_file(train):
    class Lines(Toy):
        def read(self, source):
            return [Example({"text": line}) for _, line in source.lines()]

    with pytest.raises(UserError, match="<data>: this task reads lines of text"):
        train("run", task=Lines, data=["a"])
