"""A folder of documents: its passages, and learning from them alone."""

import json
import re

import documents
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs.retrieval import pairs
from runs import assert_same_run, lines

import graftwork
from graftwork import Base, Source, UserError
from graftwork_retrieval.data.conversion import Section
from graftwork_retrieval.data.cutting import Cutter
from graftwork_retrieval.data.passages import read_passages
from graftwork_retrieval.pretrained.recipe import Recipe, TowerRecipe
from graftwork_retrieval.pretrained.tokens import Tokens
from graftwork_retrieval.settings import RetrievalSettings
from graftwork_retrieval.training import generator, safe_defaults

MINUTES = """---
title: May
year: 2024
---
Opening.

Keys
----
The key is under the
red pot by the door. Ana has another one in her car. Bo lost his in the garden.

```sh
# no heading
```

## Empty

# Food
Bo eats.
"""


@pytest.fixture(scope="module")
def tokens(base):
    return Tokens(Base(str(base)), TowerRecipe("", 64, 96, prefix="p: "), "document")  # a token is a character


def passages(path, tokens=None):
    source = Source(path)
    found = list(read_passages(source, tokens))
    source.raise_problems()
    return found


@pytest.fixture
def docs(write):
    texts = [" ".join(row["pos"] * 3) + "." for row in pairs(18)]
    for number in range(6):
        path = write(f"docs/{number}.md", f"# T{number}\n\n" + "\n\n".join(texts[3 * number : 3 * number + 3]))
    return path.parent


def test_markdown_is_cut_at_headings_and_sentences_and_an_edit_changes_one_id(write, tokens):
    folder = write("docs/a/minutes.md", MINUTES).parents[1]
    found = passages(folder, tokens)
    assert [passage.text for passage in found] == [
        "May Opening.",
        "May > Keys The key is under the\nred pot by the door.",
        "May > Keys Ana has another one in her car. Bo lost his in the garden.",
        "May > Keys ```sh\n# no heading\n```",
        "Empty",
        "May > Food Bo eats.",
    ]
    assert (found[1].title, found[1].fields) == ("May > Keys", {"year": "2024", "source": "a/minutes.md"})
    (folder / "a/minutes.md").write_bytes(MINUTES.replace("Opening", "Start").replace("\n", "\r\n").encode("utf-16"))
    assert [new.id == old.id for new, old in zip(passages(folder, tokens), found, strict=True)] == [False] + [True] * 5


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.text("ab .\n", max_size=300), st.lists(st.text("cd", min_size=1, max_size=30), max_size=1)))
)
def test_cutting_loses_nothing_and_every_passage_fits(tokens, drawn):
    sections = [Section(text, tuple(headings)) for text, headings in drawn[:3]]
    cut = list(Cutter(tokens).passages(sections))
    assert all(tokens.count([f"{title} {text}"])[0] <= 64 for _, title, text in cut)
    assert re.sub(r"[\scd]", "", "".join(text for *_, text in cut)) == re.sub(
        r"\s", "", "".join(s.text for s in sections)
    )
    everything = re.sub(r"\s", "", "".join(title + text for _, title, text in cut))
    assert all(heading in everything for section in sections for heading in section.headings)


def test_html_pdf_word_and_records_keep_their_titles_and_fields(write, capsys):
    folder = write("docs/faq.jsonl", [{"id": 7, "title": "Tea", "text": "At five.", "meta": {"year": 2020}}]).parent
    page = '<meta charset="windows-1252"><title>Café</title><script>x()</script><h2>Menu</h2><p>A <a href="u">bun</a>.'
    (folder / "page.html").write_bytes(page.encode("cp1252"))
    documents.pdf(folder / "scan.pdf", "", "Second page.")
    heading = documents.paragraph(documents.run("Rules"), style="Heading1")
    documents.docx(folder / "word.docx", heading, documents.paragraph(documents.run("No dogs.")))
    for name in ("photo.png", ".hidden.md", "~$word.docx", "run/notes.md"):
        write(f"docs/{name}", "x")
    write("docs/run/run.json", [{"format_version": 2, "status": "finished", "settings": {}}])
    assert [(passage.title, passage.text, passage.fields) for passage in passages(folder)] == [
        ("Tea", "Tea At five.", {"meta.year": 2020, "source": "faq.jsonl"}),
        ("Café > Menu", "Café > Menu A bun.", {"source": "page.html"}),
        ("scan", "Second page.", {"page": 2, "source": "scan.pdf"}),
        ("Rules", "Rules No dogs.", {"source": "word.docx"}),
    ]
    said = capsys.readouterr().err
    assert ("scan.pdf: no text on page 1" in said, "records: photo.png." in said) == (True, True)


@pytest.mark.parametrize("head", ["", '<!DOCTYPE html><meta charset="utf-8">'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_page_that_declares_no_encoding_or_a_wrong_one_is_read_as_text_is(head, encoding, tmp_path):
    (tmp_path / "page.html").write_bytes(f"{head}<p>Grüße aus Köln: 5 €.</p>".encode(encoding))
    assert [passage.text for passage in passages(tmp_path)] == ["Grüße aus Köln: 5 €."]


def test_a_page_with_a_damaged_byte_is_named(cli, tmp_path):
    (tmp_path / "page.html").write_bytes('<meta charset="utf-8">\n<p>Grüße aus Köln\n'.encode() + b"\xff und")
    result = cli("check", "retrieval", "--data-only", "--data", tmp_path)
    assert result.code == 2
    assert re.search(r"page.html:\d: this line is not in the encoding of the others", result.err)


def test_markdown_may_begin_with_html(write):
    folder = write("docs/a.md", "<header>Tea</header>").parent
    assert [passage.text for passage in passages(folder)] == ["Tea"]


def test_an_empty_folder_and_files_that_cannot_be_read_are_named(cli, docs, tmp_path):
    (tmp_path / "empty").mkdir()
    assert (
        "there is no document with text" in cli("check", "retrieval", "--data-only", "--data", tmp_path / "empty").err
    )
    documents.pdf(docs / "scan.pdf", "")
    for name in ("broken.pdf", "broken.docx", "binary.txt"):
        (docs / name).write_bytes(b"PK\x03\x04 and no more")
    result = cli("check", "retrieval", "--data-only", "--data", docs)
    assert result.code == 2
    for cause in (
        "scan.pdf: this PDF holds no text",
        "not a readable PDF",
        "not a readable Word",
        "binary.txt: this is a",
    ):
        assert result.err.count(cause) == 1
    assert cli("check", "retrieval", "--data-only", "--data", docs, "--skip-bad").code == 0


@pytest.mark.parametrize(
    ("files", "data", "examples"),
    [
        ({"d/test.txt": "One.", "d/a.md": "Two."}, "d", 16),
        ({"d/train.txt": "Who is it?\tIt is Ana.\nWho else?\tBo as well.\n", "d/README.md": "Two."}, "d", 2),
        ({"d/corpus.jsonl": [{"_id": n, "text": f"Text {n}"} for n in range(3)], "d/SOURCE.md": "x"}, "d", 24),
        ({"rows.csv": "title,body,year\nA,One.,1\nB,Two.,2\n"}, "rows.csv", 16),
        ({"rows.csv": "query,document,text\nA,One.,x\nB,Two.,y\n"}, "rows.csv", 2),
    ],
)
def test_queries_are_synthetic_only_where_there_are_none(files, data, examples, write, tmp_path):
    for name, content in files.items():
        write(name, content)
    assert graftwork.check("retrieval", tmp_path / data, data_only=True)["examples"]["total"] == examples


def test_documents_alone_train_near_the_base_and_their_metrics_are_marked(train, docs, tmp_path, capsys):
    run = train(docs, "task.max_length=48", "task.made_up_queries=40")
    assert "Documents:" in (said := capsys.readouterr().err)
    assert "0% cut at 48" in said.partition("Documents:")[2]
    manifest = run.manifest()
    assert (manifest["monitor"]["name"], sum(manifest["data"]["examples"].values())) == ("made_up_ndcg@10", 40)
    assert manifest["settings"]["train"]["keep_base"] > 0
    metrics = run.evaluate(docs, out=tmp_path / "details")
    assert all("made_up_" in name for name in [*metrics, *lines(run, "val")[0]] if "@" in name or "gain" in name)
    assert (tmp_path / "details/made_up_queries.jsonl").exists()
    held_out, trained = (set(run.dataset(docs, split).column("positive")) for split in ("val", "train"))
    assert not held_out & trained

    paused = train(docs, "task.max_length=48", "task.made_up_queries=40", "train.minutes=1e-9", name="paused")
    assert_same_run(run, graftwork.resume(paused.path, settings=["train.cache=false"]))


def test_a_base_moves_far_only_if_the_language_is_unknown_or_it_cannot_search(base, monkeypatch):
    recipe = Recipe(dict.fromkeys(("query", "document"), TowerRecipe("", 64, 96)), separate=False, cosine=True)
    probe = safe_defaults.Probe(Base(str(base)), recipe, RetrievalSettings(), torch.device("cpu"))
    assert probe.quotations_found(["a", "b", "c", "d"]) == (1, 1)  # each is its own quotation
    vocabulary = {word: n for n, word in enumerate(["[UNK]", "the", "key", "pot", "der", "to", "##pf"])}
    probe.tokens["document"].tokenizer = transformers.BertTokenizer(vocab=vocabulary)
    english, german = ["The key, the pot 12345 extraordinarily"], ["Der Topf, der Topf und"]
    assert [safe_defaults.share_split(probe.tokens["document"].tokenizer, texts) for texts in (english, german)] == [
        0,
        0.6,
    ]

    def kept(texts, found, is_run=False):
        monkeypatch.setattr(probe, "quotations_found", lambda passages: found)
        return safe_defaults.defaults(texts, probe, is_run)["train.keep_base"]

    assert kept(german, (0.9, 1)) == kept(english, (0.3, 1)) < 0.5
    assert kept(english, (0.9, 1)) == kept(english, (0.3, 0.3)) == kept(english, (0.3, 1), is_run=True) >= 0.9

    probe.tokens["query"].tokenizer = probe.tokens["document"].tokenizer
    assert safe_defaults.for_real_queries(english * 50, probe) == safe_defaults.for_real_queries(german, probe) == {}
    rates = safe_defaults.for_real_queries(german * 50, probe)
    assert rates["task.embedding_lr"] > 10 * rates["optimizer.lr"]


def test_training_hides_a_quotation_from_its_passage_and_its_source_is_no_negative(train, write):
    words = [f"{a}{b}" for a in "abcdefghijklm" for b in "nopqrstuvw"]
    folder = write("docs/long.md", " ".join(words[:80])).parent
    write("docs/short.md", " ".join(words[80:120]))
    run = train(folder, "train.steps=0", "train.holdout=0")
    dataset, tokenizer = run.dataset(folder, "train"), run.task.tokens["document"].tokenizer
    corpus, kinds = dataset.tables["corpus"], set()
    for item in dataset:
        item.step = 1
        batch = run.task.collate([item], dataset)
        assert {row["same"] for row in corpus if item["text"] in row["text"]} <= set(batch.known[0].tolist())
        (positive,) = (row["text"] for row in corpus if row["key"] == item["positive"])
        seen = tokenizer.decode(batch.passages.ids, skip_special_tokens=True)
        assert seen.split() in (positive.split(), positive.replace(item["text"], "").split())
        kinds.add((item["text"] in positive, item["text"] in seen))
    assert kinds == {(False, False), (True, False), (True, True)}


def test_a_querys_cloze_does_not_depend_on_the_other_queries_in_its_process(train, write):
    words = [f"{a}{b}" for a in "abcde" for b in "nopqrstu"]
    folder = write("docs/a.md", " ".join(words)).parent
    write("docs/b.md", " ".join(reversed(words)))
    run = train(folder, "train.steps=0", "train.holdout=0")
    dataset = run.dataset(folder, "train")
    items = list(dataset)
    for item in items:
        item.step = 1

    def positives(items):
        batch = run.task.collate(items, dataset)
        passages = batch.passages.ids.split(list(batch.passages.packing.lengths))
        return [passages[row].tolist() for row in batch.positives]

    together = positives(items)
    assert together == [positives([item])[0] for item in items]
    assert len(set(map(tuple, together))) > 4


def test_real_queries_choose_the_checkpoint_and_each_dataset_is_searched_by_itself(train, docs, beir):
    run = train([docs, beir], "task.made_up_queries=40", "train.keep_base=0")
    (best,) = (line for line in lines(run, "val") if line["step"] == run.step)
    assert (run.manifest()["monitor"]["name"], run.manifest()["settings"]["train"]["keep_base"]) == ("ndcg@10", 0)
    assert best["made_up_ndcg@10"] == best["docs/made_up_ndcg@10"]
    alone = run.evaluate(beir, "val", {"baselines": False})["ndcg@10"]
    assert best["ndcg@10"] == best["beir/ndcg@10"] == pytest.approx(alone)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_generator_of_either_kind_writes_the_same_again_and_leaves_the_hosts_draws(kind, tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = (
        {"n_embd": 16, "n_layer": 1, "n_head": 2} if kind == "gpt2" else {"d_model": 16, "d_ff": 16, "num_layers": 1}
    )
    ids = {"bos_token_id": 2, "eos_token_id": 3, "decoder_start_token_id": 0, "vocab_size": len(tiny.tokenizer())}
    auto = transformers.AutoModelForCausalLM if kind == "gpt2" else transformers.AutoModelForSeq2SeqLM
    auto.from_config(transformers.AutoConfig.for_model(kind, **sizes, **ids)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(generator, "is_useful", lambda query, passage, best: passage != "bad")
    monkeypatch.setattr(generator, "_NEW_TOKENS", 6)
    writer, state = generator.Generator(str(tmp_path), None, torch.device("cpu")), torch.get_rng_state()
    first = writer.queries(["one", "bad", "long " * 400])
    assert [query is None for query in first] == [False, True, False]
    assert first == writer.queries(["one", "bad", "long " * 400])
    assert torch.equal(state, torch.get_rng_state())


def test_generated_queries_are_filtered_and_trained_on(train, write, base, monkeypatch, capsys):
    written = {
        "Ana bakes bread.": 'Here is one:\n1. Question: "What does Ana make?" Bread.',
        "Bo eats red apples.": "Bo eats red",
        "Cy sings loudly.": "What is this about?",
        "Di runs.": "Di?",
    }
    data = write("corpus.jsonl", [{"text": text} for text in written])
    with pytest.raises(UserError, match=r"task\.generator .* cannot generate text"):
        train(data, f"task.generator={base}")

    def load(self, name, prompt, device):
        self.runtime = graftwork.Inference("cpu")
        self._write = lambda texts: [generator.first_question(written[text]) for text in texts]

    monkeypatch.setattr(generator.Generator, "__init__", load)
    run = train(data, "task.generator=writer", "task.made_up_queries=4", "train.holdout=0")
    assert "4 (1 by writer;" in capsys.readouterr().err
    queries = {item["text"] for item in run.dataset(data, "train")}
    assert queries == {"What does Ana make?", *list(written)[1:]}


def test_each_querys_rank_and_those_that_moved_most_are_written(train, beir, tmp_path):
    run = train(beir, "optimizer.lr=0.01")
    metrics = run.evaluate(beir, options={"trec_run": tmp_path / "trec"}, out=tmp_path / "out")
    rows, gained, lost = (
        [json.loads(line) for file in tmp_path.glob(f"out/{name}.jsonl") for line in file.read_text().splitlines()]
        for name in ("queries", "gained", "lost")
    )
    ranked = [line.split() for line in (tmp_path / "trec").read_text().splitlines()]
    texts = {row["_id"]: row["text"] for row in map(json.loads, (beir / "corpus.jsonl").read_text().splitlines())}
    assert len(rows) == 10
    assert gained or lost
    for row in rows:
        own = [document for query, _, document, *_ in ranked if query == row["id"]]
        assert row["rank"] == 1 + min(map(own.index, row["relevant_ids"]))
        assert row["found"] == [texts[name] for name in own[:5]]
        assert row["relevant"] == [texts[name] for name in row["relevant_ids"]]
    assert sum(row["gain"] for row in rows) / 10 == pytest.approx(metrics["base/gain"], abs=1e-3)
    gains = sorted(row["gain"] for row in rows)
    assert [row["gain"] for row in lost] == [gain for gain in gains if gain < 0]
    assert [row["gain"] for row in gained] == [gain for gain in gains[::-1] if gain > 0]
