"""Requests and answers, as the OpenAPI document shows them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

_OPTIONS = "Options of predict; the server's description lists those that a request may set."
_MAX_KEYS = 100


class Body(BaseModel):
    """A request's body. pydantic builds an error for each bad element, which blocks the event loop.

    So the number of keys is limited, and subclasses declare their lists with `fail_fast`.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Any) -> Any:
        """Many clients send null for a field that was not set."""
        if not isinstance(body, dict):
            return body
        for part in (body, *body.values()):
            if isinstance(part, dict) and len(part) > _MAX_KEYS:
                raise PydanticCustomError("too_many_keys", f"an object in it has over {_MAX_KEYS} keys")
        return {name: value for name, value in body.items() if value is not None}


class _Request(Body):
    options: dict[str, bool | int | float | str | None] = Field({}, description=_OPTIONS)


class PredictRequest(_Request):
    """Either `text` or `rows`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"rows": ["one", {"text": "two"}]}]})

    text: str | None = Field(None, description="One text.")
    rows: Annotated[list[str | dict[str, Any]], Field(fail_fast=True)] | None = Field(
        None, description="Texts, or objects with the task's fields."
    )


class Prediction(BaseModel):
    values: dict[str, Any]
    files: dict[str, str] = Field(description="Base64, by suffix: `.wav`.")


class Predictions(BaseModel):
    outputs: list[Prediction] = Field(description="One for each row, in order.")


class EmbeddingsRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["one", "two"]}]})

    input: str | Annotated[list[str], Field(fail_fast=True)] = Field(
        description="The texts to embed. Token ids are not accepted."
    )
    model: str = Field("", description="NAME:query or NAME:document says whether the texts are queries or documents.")
    input_type: Literal["query", "document", "passage", "search_query", "search_document"] | None = Field(
        None, description="Another way to say whether the texts are queries or documents."
    )
    encoding_format: Literal["float", "base64"] = Field("float", description="base64 is little-endian float32.")
    dimensions: int | None = Field(None, description="Shortens the embeddings, if the task has an option of this name.")
    user: str | None = Field(None, description="Ignored.")

    @field_validator("input", mode="before")
    @classmethod
    def _is_not_tokens(cls, texts: Any) -> Any:
        if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
            raise PydanticCustomError(
                "token_ids",
                "these are token ids, which mean other words to this model's tokenizer. Send texts. "
                "In LangChain, use graftwork_serve.langchain.GraftworkEmbeddings, or check_embedding_ctx_length=False",
            )
        return texts


class Voice(BaseModel):
    id: str


class SpeechRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "one two", "voice": "default"}]})

    input: str = Field(description="What to say.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    voice: str | Voice = Field("default", description="One of the run's speakers.")
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = Field("mp3", description="pcm is 16 bits, 24 kHz.")
    speed: float = Field(1.0, ge=0.25, le=4, description="The speaking speed, if the task has the option length_scale.")
    instructions: str | None = Field(None, description="Ignored.")
    stream_format: Literal["audio"] = "audio"


class Cause(BaseModel):
    message: str
    type: str


class Error(BaseModel):
    error: Cause
