import json
import shutil

import pytest
import tiny
from jobs.retrieval import pairs

import graftwork


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.encoder_folder(tmp_path_factory.mktemp("base") / "encoder")


def writer(folder):
    def put(name, content):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content), "utf-8"
        )
        return path

    return put


@pytest.fixture
def write(tmp_path):
    """`write("name", content)`: text as it is, or rows as JSON lines."""
    return writer(tmp_path)


def write_beir(write):
    """40 queries over 40 documents, some of them copies of each other; graded, with a judged irrelevant one each."""
    rows = pairs(40)
    write("beir/corpus.jsonl", [{"_id": f"d{i}", "title": "", "text": row["pos"][0]} for i, row in enumerate(rows)])
    write("beir/queries.jsonl", [{"_id": f"q{i}", "text": row["query"]} for i, row in enumerate(rows)])
    for split, numbers in {"train": range(24), "dev": range(24, 30), "test": range(30, 40)}.items():
        judged = "".join(f"q{i}\td{i}\t2\nq{i}\td{i - 1}\t{i % 2}\n" if i % 6 else f"q{i}\td{i}\t1\n" for i in numbers)
        folder = write(f"beir/qrels/{split}.tsv", "query-id\tcorpus-id\tscore\n" + judged).parents[1]
    return folder


@pytest.fixture
def beir(write):
    return write_beir(write)


@pytest.fixture(scope="session")
def shared_beir(tmp_path_factory):
    """The same data, for tests that do not change it."""
    return write_beir(writer(tmp_path_factory.mktemp("shared")))


def trainer(base, folder):
    def run(data, *settings, base=base, name="run", **options):
        shutil.rmtree(folder / name, ignore_errors=True)
        settings = [
            "train.steps=2",
            "train.batch_size=8",
            "train.log_every=1",
            "train.precision=fp32",
            "device=cpu",
            *settings,
        ]
        return graftwork.train("retrieval", data, base=base, out=folder / name, settings=settings, **options)

    return run


@pytest.fixture
def train(base, tmp_path):
    return trainer(base, tmp_path)


@pytest.fixture(scope="module")
def train_shared(base, tmp_path_factory):
    """Like `train`, for a run that several tests of a module read."""
    return trainer(base, tmp_path_factory.mktemp("shared"))
