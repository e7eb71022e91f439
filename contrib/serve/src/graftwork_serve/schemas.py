"""Requests and answers, as the OpenAPI document shows them."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_OPTIONS = "Options of predict; the server's description lists those that a request may set."


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    options: dict[str, bool | int | float | str | None] = Field({}, description=_OPTIONS)


class PredictRequest(_Request):
    """Either `text` or `rows`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"rows": ["one", {"text": "two"}]}]})

    text: str | None = Field(None, description="One text.")
    rows: list[str | dict[str, Any]] | None = Field(None, description="Texts, or objects with the task's fields.")


class Prediction(BaseModel):
    values: dict[str, Any]
    files: dict[str, str] = Field(description="Base64, by suffix: `.wav`.")


class Predictions(BaseModel):
    outputs: list[Prediction] = Field(description="One for each row, in order.")


class EmbeddingsRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["one", "two"]}]})

    input: str | list[str] = Field(description="Texts. Token ids are not taken.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    encoding_format: Literal["float", "base64"] = Field("float", description="base64 is little-endian float32.")
    dimensions: int | None = Field(None, description="Fewer, where the task has an option of this name.")
    user: str | None = Field(None, description="Ignored.")


class Voice(BaseModel):
    id: str


class SpeechRequest(_Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "one two", "voice": "default"}]})

    input: str = Field(description="What to say.")
    model: str | None = Field(None, description="Ignored: a server has one model.")
    voice: str | Voice = Field("default", description="One of the run's speakers.")
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = Field("mp3", description="pcm is 16 bits, 24 kHz.")
    speed: float = Field(1.0, ge=0.25, le=4, description="Where the task has the option length_scale.")
    instructions: str | None = Field(None, description="Ignored.")
    stream_format: Literal["audio"] = "audio"


class Cause(BaseModel):
    message: str
    type: str


class Error(BaseModel):
    error: Cause
