"""The body of a request for a chat completion."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

_IGNORED = ("metadata", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user")

Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    """The same fields as OpenAI's. An unsupported field that would change the answer is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)
    model: str = Field("", description="Ignored: a server has one model.")
    tools: list[dict[str, Any]] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=1, le=2**24)
    max_completion_tokens: int | None = Field(None, ge=1, le=2**24)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # Many clients send these with their neutral values.
    n: Literal[1] = 1
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    logprobs: Literal[False] = False
    response_format: dict[Literal["type"], Literal["text"]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_unset_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value not in (None, {}) and name not in _IGNORED}

    def row(self) -> dict[str, Any]:
        return {"messages": self.messages, "tools": self.tools if self.tool_choice == "auto" else []}

    def options(self) -> dict[str, Any]:
        """The options of `predict`. Those that the request leaves out keep the server's values."""
        options = self.model_dump(include={"temperature", "top_p", "top_k", "repetition_penalty"}, exclude_none=True)
        options["seed"] = self.seed % 2**63
        if most := self.max_completion_tokens or self.max_tokens:
            options["max_new_tokens"] = most
        return options

    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop
