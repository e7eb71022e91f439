"""LangChain's embeddings class for a graftwork server. It needs the package langchain-openai."""

from __future__ import annotations

from typing import Any

import langchain_openai


class GraftworkEmbeddings(langchain_openai.OpenAIEmbeddings):
    """An `OpenAIEmbeddings` that tells the server whether it embeds a query or a document, and sends plain text."""

    def __init__(self, base_url: str = "http://127.0.0.1:8000/v1", api_key: Any = "none", **options: Any) -> None:
        usual: dict[str, Any] = {"model": "graftwork", "chunk_size": 64, "check_embedding_ctx_length": False}
        super().__init__(base_url=base_url, api_key=api_key, **usual | options)

    def embed_documents(self, texts: list[str], chunk_size: int | None = None, **options: Any) -> list[list[float]]:
        return super().embed_documents(texts, chunk_size, **_as("document") | options)

    def embed_query(self, text: str, **options: Any) -> list[float]:
        return super().embed_query(text, **_as("query") | options)

    async def aembed_documents(
        self, texts: list[str], chunk_size: int | None = None, **options: Any
    ) -> list[list[float]]:
        return await super().aembed_documents(texts, chunk_size, **_as("document") | options)

    async def aembed_query(self, text: str, **options: Any) -> list[float]:
        return await super().aembed_query(text, **_as("query") | options)


def _as(side: str) -> dict[str, Any]:
    return {"extra_body": {"input_type": side}}
