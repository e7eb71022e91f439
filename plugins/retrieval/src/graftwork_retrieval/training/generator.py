"""Generating queries for passages with a language model, and filtering out those that would teach nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graftwork import Inference, UserError, track
from graftwork_hf import load_config, load_model, load_tokenizer, quiet, stated_context
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.data.collections import key
from graftwork_retrieval.pretrained.model_names import as_base, errors_naming

PLACEHOLDER = "{passage}"
INSTRUCTION = "Write one short question that this passage answers, in the passage's language.\n\n{passage}"
_FOR_ENCODER_DECODERS = "Generate a question about this passage: {passage}"
_FOR_CAUSAL_MODELS = "Passage: {passage}\n\nA question that the passage answers:"
_QUERY_GENERATORS = re.compile(r"doc2query|query-?gen|doct5query", re.IGNORECASE)
_AT_ONCE = 16
_TRIES = 2
_NEW_TOKENS = 32
_PASSAGE_TOKENS = 320
_WORDS = range(3, 33)
_RANK = 3


class Generator:
    def __init__(self, name: str, prompt: str | None, device: torch.device) -> None:
        import transformers

        with errors_naming("task.generator", name):
            base = as_base(name)
            config = load_config(base)
            self.is_causal = not config.is_encoder_decoder
            is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            if self.is_causal and (is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
                raise UserError(
                    f"task.generator {name}: a {config.model_type} model cannot generate text. "
                    "Give a language model, such as google/flan-t5-base."
                )
            kind = transformers.AutoModelForCausalLM if self.is_causal else transformers.AutoModelForSeq2SeqLM
            self.runtime = Inference(device)
            if self.runtime.precision == "fp16" and not self.is_causal:  # T5's activations overflow in fp16
                self.runtime = Inference(device, "fp32")
            self.model: Any = self.runtime.place(load_model(kind, base))
            self.tokenizer = tokenizer = load_tokenizer(base)
        tokenizer.padding_side = "left" if self.is_causal else "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        self.uses_chat = self.is_causal and bool(tokenizer.chat_template)
        usual = INSTRUCTION if self.uses_chat else _FOR_CAUSAL_MODELS if self.is_causal else _FOR_ENCODER_DECODERS
        self.prompt = prompt or (PLACEHOLDER if _QUERY_GENERATORS.search(name) else usual)
        positions = stated_context(config) or 2**20
        self.room = min(_PASSAGE_TOKENS, positions - _NEW_TOKENS - len(tokenizer.encode(self._prompted(""))) - 4)
        if self.room < 8:
            raise UserError(
                f"task.generator_prompt: {name} takes {positions} tokens, and this leaves none. Shorten it."
            )

    def queries(self, passages: Sequence[str], spans: Sequence[str] = ()) -> list[str | None]:
        """Write one query per passage, or `None` if no attempt passed the filter. Equal inputs give equal queries."""
        devices: list[int] | None = [] if self.runtime.device.type == "cpu" else None
        with torch.random.fork_rng(devices), self.runtime.inferring(), quiet():
            seed = torch.default_generator.manual_seed if devices == [] else torch.manual_seed
            seed(key(*passages) % 2**63)
            return useful_queries(passages, lambda numbers, attempt: self._write([passages[n] for n in numbers]))

    def _prompted(self, passage: str) -> str:
        text = self.prompt.replace(PLACEHOLDER, passage)
        if not self.uses_chat:
            return text
        turns = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(
            turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _write(self, passages: Sequence[str]) -> list[str]:
        tokenizer = self.tokenizer
        rows = tokenizer(list(passages), add_special_tokens=False, verbose=False)["input_ids"]
        fitting = (
            text if len(ids) <= self.room else tokenizer.decode(ids[: self.room])
            for text, ids in zip(passages, rows, strict=True)
        )
        prompts = [self._prompted(text) for text in fitting]
        inputs = tokenizer(
            prompts,
            return_tensors="pt",
            padding=True,
            add_special_tokens=not self.uses_chat,
            return_token_type_ids=False,
        ).to(self.runtime.device)
        ids = self.model.generate(
            **inputs,
            do_sample=True,
            num_beams=1,
            temperature=0.8,
            top_k=25,
            top_p=0.95,
            max_new_tokens=_NEW_TOKENS,
            pad_token_id=tokenizer.pad_token_id,
        )
        written = ids[:, inputs["input_ids"].shape[1] :] if self.is_causal else ids
        return [first_question(text) for text in tokenizer.batch_decode(written, skip_special_tokens=True)]


def useful_queries(passages: Sequence[str], write: Callable[[list[int], int], list[str]]) -> list[str | None]:
    """Generate and filter queries. `write` takes the indices of some passages and the number of the attempt."""
    found: list[str | None] = [None] * len(passages)
    distinct = list(dict.fromkeys(passages))
    search = Bm25.of(distinct)
    seen = set[str]()
    for attempt in range(_TRIES):
        missing = sorted((n for n, query in enumerate(found) if query is None), key=lambda n: len(passages[n]))
        starts = range(0, len(missing), _AT_ONCE)
        for numbers in (missing[at : at + _AT_ONCE] for at in track(starts, "Writing queries", len(starts))):
            written = write(numbers, attempt)
            for number, query, hits in zip(numbers, written, search.search(written, _RANK), strict=True):
                if query not in seen and is_useful(query, passages[number], [distinct[row] for row in hits]):
                    found[number] = query
                    seen.add(query)
    return found


def first_question(text: str) -> str:
    """Extract the first question, without the introduction, number, label and quotation marks that models add."""
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.endswith(":")] or [""]
    line = next((line for line in lines if "?" in line), lines[0])
    line = re.sub(r"^([-*•]+|\d+[.)])?\s*((question|query|q)\s*:)?", "", line, flags=re.IGNORECASE)
    return "".join(line.partition("?")[:2]).strip(' "“”*')


def is_useful(query: str, passage: str, best: Sequence[str]) -> bool:
    """Whether a query is neither a fragment nor a copy, and specific enough that its passage is among BM25's `best`."""
    return len(query.split()) in _WORDS and query.casefold().rstrip("?.") not in passage.casefold() and passage in best
