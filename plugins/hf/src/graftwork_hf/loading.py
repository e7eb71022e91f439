"""Models, tokenizers and their side files, by hub name or folder. No code from a model's repository is run."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from graftwork import Base, UserError, first_line

log = logging.getLogger("graftwork")


def pin_revision(name: str) -> str:
    """The commit that the hub has for `name` now; without a network, the cached one."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"--base {name}: there is no such folder, and it is no hub name. Check the path.")
    try:
        file = hub.hf_hub_download(name, "config.json")
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.EntryNotFoundError, OSError, ValueError) as error:
        if _status(error) in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise UserError(
                f"--base {name}: there is no such folder, and the Hugging Face hub has no such model that you may "
                "read. Check the spelling; for a private or gated model, run `hf auth login`."
            ) from error
        raise UserError(
            f"--base {name}: the Hugging Face hub cannot be reached, and there is no cached copy. "
            "Connect once, or give a folder that holds the model."
        ) from error
    return Path(file).parent.name


def _status(error: Exception) -> int | None:
    """The hub's client reports a refusal as a failed connection, with the answer as its cause."""
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer.status_code for answer in answers if answer is not None), None)


def find_file(base: Base, name: str) -> Path | None:
    """One of the base's files, downloaded if need be; `None` if it has no such file."""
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
        raise UserError(f"--base {base.name}: cannot fetch {name} ({first_line(error)}). Try again.") from error


def read_json(base: Base, name: str) -> Any:
    """The content of one of the base's JSON files; `None` if it has no such file."""
    path = find_file(base, name)
    try:
        return path and json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path}: this is not valid JSON ({error}). Copy the model again.") from error


def load_config(base: Base, subfolder: str = "") -> Any:
    from transformers import AutoConfig

    return _load(AutoConfig, base, subfolder, "configuration")


def load_tokenizer(base: Base, subfolder: str = "") -> Any:
    from transformers import AutoTokenizer

    tokenizer = _load(AutoTokenizer, base, subfolder, "tokenizer")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up where the files are missing
        raise UserError(f"--base {base.name}: it holds no tokenizer. Save the model's tokenizer beside it.")
    return tokenizer


def load_model(auto_class: Any, base: Base, dropout: float | None = None, subfolder: str = "") -> Any:
    """In fp32 and eval mode. `dropout` replaces every dropout rate of the model."""
    config = load_config(base, subfolder)
    for key, value in config.to_dict().items() if dropout is not None else ():
        if re.search(r"dropout|pdrop|layerdrop", key) and type(value) in (int, float):
            setattr(config, key, float(dropout or 0) if "layerdrop" not in key else 0.0)
    model, report = _load(
        auto_class,
        base,
        subfolder,
        "weights",
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        use_kernels=False,
    )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        # They would be drawn at random, and drawn anew wherever a run with an adapter is loaded.
        raise UserError(f"--base {base.name}: it lacks the weight {missing[0]}. Use a whole model of the task's kind.")
    for tensor in (*model.parameters(), *model.buffers()):
        # Off the mapped file: how a matrix is aligned decides how its products round.
        tensor.data = tensor.data.clone()
    return model


def _load(auto_class: Any, base: Base, subfolder: str, what: str, **options: Any) -> Any:
    options |= {"revision": base.revision, "subfolder": subfolder, "trust_remote_code": False}
    try:
        with quiet():
            return auto_class.from_pretrained(base.name, **options)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file surfaces as nearly any type
        raise UserError(
            f"--base {base.name}: cannot load its {what} ({first_line(error)}). "
            "It must be a model that transformers itself knows, whole, on this machine or within reach."
        ) from error


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' progress bars and loading reports."""
    from transformers.utils import logging as theirs

    verbosity, bars = theirs.get_verbosity(), theirs.is_progress_bar_enabled()
    theirs.set_verbosity_error()
    hook = theirs.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})) if bars else None
    try:
        yield
    finally:
        theirs.set_verbosity(verbosity)
        if bars:
            theirs.set_tqdm_hook(hook)
