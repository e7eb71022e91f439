"""SQuAD's JSON: articles, their paragraphs, and each paragraph's questions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from graftwork import Record, UserError
from graftwork_retrieval.data.files import DataFile
from graftwork_retrieval.data.layout import Judged, Layout, Passage


class Squad(Layout):
    @classmethod
    def recognises(cls, data: DataFile) -> bool:
        articles = data.json.get("data")
        return isinstance(articles, list) and any(isinstance(a, Mapping) and "paragraphs" in a for a in articles[:1])

    def rows(self) -> Iterator[Judged]:
        source = self.data.source
        path = self.data.path
        source.note(f"{path}: SQuAD; query = question, positive = context. Titles and answers are not used.")
        for article in self._objects(self.data.json, "data", f"{path}: "):
            for paragraph in self._objects(article, "paragraphs", f"{article.place}."):
                for question in self._objects(paragraph, "qas", f"{paragraph.place}."):
                    try:
                        yield self._read(question, paragraph)
                    except UserError as error:
                        source.reject(question.place, error.cause)

    def _read(self, question: Record, paragraph: Record) -> Judged:
        row = Judged(question.text("question"), question.place, self.data.split, question.text("id"))
        passage = Passage(paragraph.text("context"))
        if not row.query or not passage.text:
            raise UserError("the question or its context is empty or absent. Fill it in, or remove the question.")
        if question.text("is_impossible") == "true":  # its paragraph does not answer it
            row.negatives.append(passage)
        else:
            row.positives.append(passage)
        return row

    def _objects(self, holder: Mapping[str, Any], name: str, place: str) -> Iterator[Record]:
        listed = holder.get(name)
        if not isinstance(listed, list) or not all(isinstance(each, Mapping) for each in listed):
            self.data.source.reject(f"{place}{name}", "expected a list of objects. Fix it, or remove what holds it.")
            return
        for number, each in enumerate(listed):
            yield Record(each, f"{place}{name}[{number}]")
