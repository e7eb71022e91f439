"""Queries that a language model writes for passages, without those that would teach nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graftwork import Inference, UserError, track
from graftwork_hf import load_config, load_model, load_tokenizer, quiet, stated_context
from graftwork_retrieval.data.bm25 import Bm25
from graftwork_retrieval.data.collections import key
from graftwork_retrieval.pretrained.model_names import as_base, naming

PLACEHOLDER = "{passage}"
INSTRUCTION = "Write one short question that this passage answers, in the passage's language.\n\n{passage}"
_FOR_ENCODER_DECODERS = "Generate a question about this passage: {passage}"
_TO_CONTINUE = "Passage: {passage}\n\nA question that the passage answers:"
_TRAINED_FOR_IT = re.compile(r"doc2query|query-?gen|doct5query", re.IGNORECASE)
_AT_ONCE, _TRIES, _NEW_TOKENS, _PASSAGE_TOKENS = 16, 2, 32, 320
_WORDS = range(3, 33)
_RANK = 3


class Generator:
    def __init__(self, name: str, prompt: str | None, device: torch.device) -> None:
        import transformers

        with naming("task.generator", name):
            base = as_base(name)
            config = load_config(base)
            self.continues = not config.is_encoder_decoder
            is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
            if self.continues and (is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
                raise UserError(
                    f"task.generator {name}: a {config.model_type} model cannot generate text. "
                    "Give a language model, such as google/flan-t5-base."
                )
            kind = transformers.AutoModelForCausalLM if self.continues else transformers.AutoModelForSeq2SeqLM
            self.runtime = Inference(device)
            if self.runtime.precision == "fp16" and not self.continues:  # T5's activations overflow in it
                self.runtime = Inference(device, "fp32")
            self.model: Any = self.runtime.place(load_model(kind, base))
            self.tokenizer = tokenizer = load_tokenizer(base)
        tokenizer.padding_side = "left" if self.continues else "right"
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        self.chats = self.continues and bool(tokenizer.chat_template)
        usual = INSTRUCTION if self.chats else _TO_CONTINUE if self.continues else _FOR_ENCODER_DECODERS
        self.prompt = prompt or (PLACEHOLDER if _TRAINED_FOR_IT.search(name) else usual)
        positions = stated_context(config) or 2**20
        self.room = min(_PASSAGE_TOKENS, positions - _NEW_TOKENS - len(tokenizer.encode(self._prompted(""))) - 4)
        if self.room < 8:
            raise UserError(
                f"task.generator_prompt: {name} takes {positions} tokens, and this leaves none. Shorten it."
            )

    def queries(self, passages: Sequence[str], spans: Sequence[str] = ()) -> list[str | None]:
        """One for each passage; `None` where no try passed the filter. The same passages give the same queries."""
        devices: list[int] | None = [] if self.runtime.device.type == "cpu" else None
        with torch.random.fork_rng(devices), self.runtime.inferring(), quiet():
            seed = torch.default_generator.manual_seed if devices == [] else torch.manual_seed
            seed(key(*passages) % 2**63)
            return useful_queries(passages, lambda numbers, attempt: self._write([passages[n] for n in numbers]))

    def _prompted(self, passage: str) -> str:
        text = self.prompt.replace(PLACEHOLDER, passage)
        if not self.chats:
            return text
        turns = [{"role": "user", "content": text}]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self.tokenizer.apply_chat_template(turns, **options))

    def _write(self, passages: Sequence[str]) -> list[str]:
        tokenizer = self.tokenizer
        rows = tokenizer(list(passages), add_special_tokens=False, verbose=False)["input_ids"]
        fitting = (
            text if len(ids) <= self.room else tokenizer.decode(ids[: self.room])
            for text, ids in zip(passages, rows, strict=True)
        )
        prompts = [self._prompted(text) for text in fitting]
        options = {"padding": True, "add_special_tokens": not self.chats, "return_token_type_ids": False}
        inputs = tokenizer(prompts, return_tensors="pt", **options).to(self.runtime.device)
        sampling = {"do_sample": True, "num_beams": 1, "temperature": 0.8, "top_k": 25, "top_p": 0.95}
        ids = self.model.generate(**inputs, **sampling, max_new_tokens=_NEW_TOKENS, pad_token_id=tokenizer.pad_token_id)
        written = ids[:, inputs["input_ids"].shape[1] :] if self.continues else ids
        return [first_question(text) for text in tokenizer.batch_decode(written, skip_special_tokens=True)]


def useful_queries(passages: Sequence[str], write: Callable[[list[int], int], list[str]]) -> list[str | None]:
    """`write` is given the numbers of some passages, and which attempt at them this is."""
    found: list[str | None] = [None] * len(passages)
    different = list(dict.fromkeys(passages))
    search, seen = Bm25.of(different), set[str]()
    for attempt in range(_TRIES):
        wanted = sorted((n for n, query in enumerate(found) if query is None), key=lambda n: len(passages[n]))
        starts = range(0, len(wanted), _AT_ONCE)
        for numbers in (wanted[at : at + _AT_ONCE] for at in track(starts, "Writing queries", len(starts))):
            written = write(numbers, attempt)
            for number, query, hits in zip(numbers, written, search.search(written, _RANK), strict=True):
                if query not in seen and is_useful(query, passages[number], [different[row] for row in hits]):
                    found[number] = query
                    seen.add(query)
    return found


def first_question(text: str) -> str:
    """Without the introduction, number, label and quotation marks that models put around it."""
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.endswith(":")] or [""]
    line = next((line for line in lines if "?" in line), lines[0])
    line = re.sub(r"^([-*•]+|\d+[.)])?\s*((question|query|q)\s*:)?", "", line, flags=re.IGNORECASE)
    return "".join(line.partition("?")[:2]).strip(' "“”*')


def is_useful(query: str, passage: str, best: Sequence[str]) -> bool:
    """No fragment and no copy, and specific enough that BM25 has its passage among the `best`."""
    return len(query.split()) in _WORDS and query.casefold().rstrip("?.") not in passage.casefold() and passage in best
