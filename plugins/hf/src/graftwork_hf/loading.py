"""Models, tokenizers and their side files, by hub name or folder. No code from a model's repository is run."""

from __future__ import annotations

import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from graftwork import Base, UserError, first_line
from graftwork_hf import streaming

log = logging.getLogger("graftwork")

_USUALLY_UNUSED = re.compile(
    r"^(cls|lm_head|head|decoder|vocab_\w+|lm_predictions|mask_predictions|\w*_predictions)\.|pooler"
    r"|\.(position_ids|inv_freq|masked_bias|attn\.bias)$"
)
"""Pretraining heads, and buffers that older releases saved. Leaving these out deserves no warning."""


def pin_revision(name: str) -> str:
    """Return the hub's current commit for `name`, or the cached one if there is no network."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise _base_error(name, "there is no such folder, and it is not a hub name. Check the path.")
    failures = []
    for file in ("config.json", "modules.json", "adapter_config.json"):  # a model, a Router, or an adapter
        try:
            return Path(hub.hf_hub_download(name, file)).parent.name
        except (errors.HfHubHTTPError, errors.EntryNotFoundError, OSError, ValueError) as error:
            failures.append(error)
    if _status(failures[0]) in (401, 403, 404) or isinstance(failures[0], errors.HFValidationError):
        raise _base_error(
            name,
            "there is no such folder, and the Hugging Face hub has no such model that you may read. "
            "Check the spelling; for a private or gated model, run `hf auth login`.",
        ) from failures[0]
    raise _base_error(
        name,
        "the Hugging Face hub cannot be reached, and there is no cached copy. "
        "Connect once, or give a folder that holds the model.",
    ) from failures[0]


def _base_error(name: str, cause: str) -> UserError:
    return UserError(cause, place=f"--base {name}")


def _status(error: Exception) -> int | None:
    """The hub's client reports a refusal as a failed connection, with the answer as its cause."""
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer.status_code for answer in answers if answer is not None), None)


def find_file(base: Base, name: str) -> Path | None:
    """Return one of the base model's files, downloading it if necessary, or `None` if there is no such file."""
    if base.revision is None:
        path = Path(base.name) / name
        return path if path.is_file() else None
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        return Path(hub.hf_hub_download(base.name, name, revision=base.revision))
    except errors.LocalEntryNotFoundError as error:
        # Offline, the cache knows that a file does not exist only if it was once asked for.
        if _status(error) != 404 and hub.try_to_load_from_cache(base.name, name, revision=base.revision) is None:
            log.warning(
                "%s: the hub is out of reach and %s is not cached, so it is taken not to exist.", base.name, name
            )
        return None
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, OSError) as error:
        raise _base_error(base.name, f"cannot fetch {name} ({first_line(error)}). Try again.") from error


def read_json(base: Base, name: str) -> Any:
    """Read one of the base model's JSON files, or return `None` if there is no such file."""
    path = find_file(base, name)
    try:
        return path and json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path}: this is not valid JSON ({error}). Copy the model again.") from error


def load_config(base: Base, subfolder: str = "", dropout: float | None = None) -> Any:
    """Load the base model's configuration. `dropout` overrides every dropout probability, and turns LayerDrop off."""
    from transformers import AutoConfig

    config = _load(AutoConfig, base, subfolder, "configuration")
    for key, value in config.to_dict().items():
        if dropout is not None and re.search(r"dropout|pdrop|layerdrop", key) and type(value) in (int, float):
            setattr(config, key, 0.0 if "layerdrop" in key else float(dropout))
    return config


def load_tokenizer(base: Base, subfolder: str = "") -> Any:
    from transformers import AutoTokenizer

    tokenizer = _load(AutoTokenizer, base, subfolder, "tokenizer")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers builds an empty one if the files are missing
        raise _base_error(base.name, "it holds no tokenizer. Save the model's tokenizer beside it.")
    return tokenizer


def load_processor(base: Base) -> Any:
    """Load the processor that turns audio or images, and any text that goes with them, into the model's inputs."""
    from transformers import AutoProcessor

    return _load(AutoProcessor, base, "", "processor")


def load_model(
    auto_class: Any, base: Base, dropout: float | None = None, subfolder: str = "", handled: Sequence[str] = ()
) -> Any:
    """Load a model in fp32 and eval mode, following `base.with_weights` and `base.defer`. See `load_config` too.

    `handled` names the layers that the model's own code adds, if the caller implements them itself.
    """
    config = load_config(base, subfolder, dropout)
    with torch.random.fork_rng([]), quiet():  # the task's random numbers must not depend on how it is loaded
        if not base.with_weights:
            return streaming.skeleton(auto_class, config)
        streamed = _load_lazily(auto_class, base, subfolder, config, base.defer) if base.defer else None
        model, unused = streamed or _load_eagerly(auto_class, base, subfolder, config)
    if (code := getattr(config, "auto_map", None)) and not handled:
        _warn_once(
            f"{base.name}: its auto_map names code of its own ({next(iter(code.values()))}), which is never run. "
            f"It is loaded as transformers' {type(model).__name__}, which may compute something else."
        )
    if left_out := sorted(
        key for key in unused if not _USUALLY_UNUSED.search(key) and not key.startswith(tuple(handled))
    ):
        _warn_once(
            f"{base.name}: {type(model).__name__} has no place for {len(left_out)} of its weights, which are left out: "
            f"{', '.join(left_out[:4])}{', …' if left_out[4:] else ''}"
        )
    return model


def _load_lazily(auto_class: Any, base: Base, subfolder: str, config: Any, defer: Any) -> tuple[Any, set[str]] | None:
    from transformers import GenerationConfig

    folder = f"{subfolder}/" if subfolder else ""
    index = read_json(base, f"{folder}model.safetensors.index.json")
    names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
    files = [file for name in names if (file := find_file(base, folder + name))]
    try:
        model = streaming.skeleton(auto_class, config)
        is_plain = len(files) == len(names) and not getattr(config, "quantization_config", None)
        unused = streaming.stream(model, files, defer) if is_plain else None
    except (safetensors.SafetensorError, ValueError, RuntimeError):  # `_load_eagerly` will report the cause
        return None
    if unused is None:
        log.info("%s: its files need converting, so it is loaded whole, in fp32, first.", base.name)
        return None
    if model.can_generate() and (options := read_json(base, f"{folder}generation_config.json")):
        model.generation_config = GenerationConfig.from_dict(options)
    return model, unused


def _load_eagerly(auto_class: Any, base: Base, subfolder: str, config: Any) -> tuple[Any, set[str]]:
    # On a GPU, transformers would by default fetch kernels from the hub, and run them.
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True, "use_kernels": False}
    model, report = _load(auto_class, base, subfolder, "weights", **options)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        # They would be initialised randomly, and differently each time that a run with an adapter is loaded.
        raise _base_error(base.name, f"it lacks the weight {missing[0]}. Use a whole model of the task's kind.")
    for tensor in (*model.parameters(), *model.buffers()):
        # Copy it out of the memory-mapped file, because a matrix's alignment affects how its products round.
        # A converted tensor is a copy already, and copying it again would double the peak memory.
        if not tensor.untyped_storage().resizable() or tensor.data_ptr() % 64:
            tensor.data = tensor.data.clone()
    return model, set(report["unexpected_keys"])


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _load(auto_class: Any, base: Base, subfolder: str, what: str, **options: Any) -> Any:
    options |= {"revision": base.revision, "subfolder": subfolder, "trust_remote_code": False}
    try:
        with quiet():
            return auto_class.from_pretrained(base.name, **options)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file surfaces as nearly any type
        raise _base_error(
            base.name,
            f"cannot load its {what} ({first_line(error)}). "
            "It must be a model that transformers itself knows, whole, on this machine or on the hub.",
        ) from error


@contextmanager
def quiet() -> Iterator[None]:
    """A context in which transformers shows no progress bars or loading reports."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)


def stated_context(config: Any) -> int | None:
    """Return the context length that the configuration states, or `None` if it states none."""
    stated = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
    positions = next((value for value in stated if isinstance(value, int) and value > 0), None)
    if positions and re.search("roberta|camembert|mpnet", config.model_type):  # positions start after padding's id
        return positions - 2
    return positions
