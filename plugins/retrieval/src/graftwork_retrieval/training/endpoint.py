"""Generating queries with a model on an OpenAI-compatible server, such as Ollama or vLLM."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from graftwork import UserError, atomic, cache_root
from graftwork_retrieval.training.generator import INSTRUCTION, PLACEHOLDER, first_question, useful_queries

KEY_VARIABLE = "GRAFTWORK_GENERATOR_KEY"
_AT_ONCE = 4
_RETRIES = 6
_SECONDS = 120.0
_PASSAGE_CHARACTERS = 4000
_NEW_TOKENS = 1024
"""This is generous, because a reasoning model thinks before it writes its one line."""


class Endpoint:
    def __init__(self, url: str, model: str, prompt: str | None, may_ask: bool) -> None:
        """`may_ask` is true only in training. Someone else's run must not send your documents to their server."""
        self._url = url
        self._model = model
        self._prompt = prompt or INSTRUCTION
        self._may_ask = may_ask

    def queries(self, passages: Sequence[str], spans: Sequence[str]) -> list[str | None]:
        """Like `Generator.queries`. The `spans` that the queries replace distinguish requests for the same passage."""
        repeats = Counter[tuple[str, str]]()
        salts = []
        for passage, span in zip(passages, spans, strict=True):
            repeats[passage, span] += 1
            salts.append(f"{repeats[passage, span]} {span}")
        with ThreadPoolExecutor(_AT_ONCE) as pool:

            def write(numbers: list[int], attempt: int) -> list[str]:
                answers = pool.map(lambda n: self._answer(passages[n], f"{attempt} {salts[n]}"), numbers)
                return [first_question(re.sub(r"(?s)<think>.*?(</think>|\Z)", "", answer)) for answer in answers]

            return useful_queries(passages, write)

    def _answer(self, passage: str, salt: str) -> str:
        """Each answer is cached at once, so that a stopped or resumed run never repeats a request."""
        prompt = self._prompt.replace(PLACEHOLDER, passage[:_PASSAGE_CHARACTERS])
        digest = hashlib.sha256(json.dumps([self._url, self._model, prompt, salt]).encode()).hexdigest()
        path = cache_root() / "queries" / digest[:2] / f"{digest[2:32]}.json"
        if not path.is_file():
            answer = self._ask(prompt, seed=int(digest[:7], 16))
            with atomic(path) as partial:
                partial.write_text(json.dumps(answer), encoding="ascii")
        return json.loads(path.read_bytes())

    def _ask(self, prompt: str, seed: int) -> str:
        if not self._may_ask:
            raise UserError(
                f"--data: these are documents without questions, and only training sends passages to {self._url}. "
                "Give a file of labelled questions."
            )
        client = self._client
        from openai import APIConnectionError, APIStatusError

        try:
            messages = [{"role": "user", "content": prompt}]
            reply = client.chat.completions.create(
                model=self._model, messages=messages, temperature=0.8, seed=seed, max_tokens=_NEW_TOKENS
            )
        except APIConnectionError as error:
            raise self._failure(f"it does not answer ({error.message.rstrip('.')}). Check that it runs.") from None
        except APIStatusError as error:  # its text may quote the key
            fixes = {401: f"Set {KEY_VARIABLE}.", 403: f"Check {KEY_VARIABLE}.", 429: "Wait for its rate limit."}
            fix = fixes.get(error.status_code, f'Check the address, and that it has the model "{self._model}".')
            raise self._failure(f"it answers with status {error.status_code}. {fix}") from None
        if not hasattr(reply, "choices"):
            raise self._failure("its answer is not a chat completion. The address usually ends in /v1.")
        message = reply.choices[0].message if reply.choices else None
        return str(getattr(message, "content", None) or "")

    def _failure(self, cause: str) -> UserError:
        return UserError(f"{cause} The answers so far are cached.", place=f"task.generator_url={self._url}")

    @functools.cached_property
    def _client(self) -> Any:
        """The client retries after rate limits, time-outs and server errors, and waits as long as the server asks."""
        try:
            import openai
        except ImportError:
            raise UserError('task.generator_url needs an extra. Run `graftwork install "retrieval[openai]"`.') from None
        # The key, organization and project are all set, or the library would send the environment's OpenAI account.
        return openai.OpenAI(
            base_url=self._url,
            api_key=os.environ.get(KEY_VARIABLE) or "none",
            organization="",
            project="",
            max_retries=_RETRIES,
            timeout=_SECONDS,
        )
