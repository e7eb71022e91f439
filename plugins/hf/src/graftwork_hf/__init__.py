"""transformers models for graftwork tasks: loading with clear errors, running without padding, language modelling."""

from graftwork_hf.causal import TokenBatch
from graftwork_hf.chat import ChatTemplate
from graftwork_hf.decoding import Cache, compiled_step, rms_norm, steps_between_reads
from graftwork_hf.export import (
    TransformersExporter,
    relative_error,
    require_text_model,
    save_for_export,
    transformers_model,
    with_true_ties,
)
from graftwork_hf.generation import end_tokens, generate
from graftwork_hf.joining import join_layers, joined
from graftwork_hf.loading import (
    find_file,
    load_config,
    load_model,
    load_processor,
    load_tokenizer,
    pin_revision,
    quiet,
    read_json,
    stated_context,
)
from graftwork_hf.losses import cross_entropy
from graftwork_hf.packed import Packed
from graftwork_hf.sampling import Sampler, SamplingOptions
from graftwork_hf.task import CausalLMTask

__all__ = [
    "Cache",
    "CausalLMTask",
    "ChatTemplate",
    "Packed",
    "Sampler",
    "SamplingOptions",
    "TokenBatch",
    "TransformersExporter",
    "compiled_step",
    "cross_entropy",
    "end_tokens",
    "find_file",
    "generate",
    "join_layers",
    "joined",
    "load_config",
    "load_model",
    "load_processor",
    "load_tokenizer",
    "pin_revision",
    "quiet",
    "read_json",
    "relative_error",
    "require_text_model",
    "rms_norm",
    "save_for_export",
    "stated_context",
    "steps_between_reads",
    "transformers_model",
    "with_true_ties",
]
