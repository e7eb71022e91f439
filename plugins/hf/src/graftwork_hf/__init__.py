"""transformers models for graftwork tasks: loading with clear errors, and running without padding."""

from graftwork_hf.loading import find_file, load_config, load_model, load_tokenizer, pin_revision, quiet, read_json
from graftwork_hf.packed import Packed

__all__ = ["Packed", "find_file", "load_config", "load_model", "load_tokenizer", "pin_revision", "quiet", "read_json"]
