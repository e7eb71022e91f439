"""LlamaIndex's fine-tuning data: one JSON object with `queries`, `corpus` and `relevant_docs`, each by id."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graftwork import Record
from graftwork_retrieval.data.cells import join_texts
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.layout import Judged, Layout, Passage

_PARTS = ("queries", "corpus", "relevant_docs")


class LlamaIndex(Layout):
    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        return all(isinstance(data.json.get(part), Mapping) for part in _PARTS)

    def __init__(self, data: DataFile) -> None:
        super().__init__(data)
        if (mode := str(data.json.get("mode", "text"))).strip().lower() != "text":
            raise data.error(f'its mode is "{mode}", and only texts can be read. Use a set of texts.')
        data.note("LlamaIndex; queries, corpus and relevant_docs")
        if others := [name for name in data.json if name not in (*_PARTS, "mode")]:
            data.warn(f"these fields are not used: {', '.join(others)}")
        self._queries = self._texts("queries")
        self._corpus = self._texts("corpus")

    def rows(self) -> Iterator[Judged]:
        data = self.data
        relevant = self.data.json["relevant_docs"]
        for name in dict.fromkeys([*self._queries, *relevant]):
            place = f'{data.path}: relevant_docs["{name}"]'
            if not self._queries.get(name):
                data.source.reject(place, 'the query is empty, or is not in "queries". Add it there.')
                continue
            listed = relevant.get(name) or []
            documents = dict.fromkeys(map(str, listed if isinstance(listed, list) else [listed]))
            positives = [Passage(self._corpus.get(document) or None, document) for document in documents]
            yield Judged(self._queries[name], place, data.split, name, positives=positives)

    def documents(self) -> list[Passage]:
        return [Passage(text, name) for name, text in self._corpus.items() if text]

    def _texts(self, part: str) -> dict[str, str]:
        texts = {}
        for name, value in self.data.json[part].items():
            fields = Record(
                value if isinstance(value, Mapping) else {"text": value}, f'{self.data.path}: {part}["{name}"]'
            )
            texts[name] = join_texts(fields.text("title"), fields.text("text"))
        return texts
