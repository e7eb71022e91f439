"""The conformance rules, each with the usual cause of a failure, and the checks that apply to every component."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import graftwork
from graftwork.contracts.device import keeping_generators
from graftwork.errors import first_line
from graftwork.host import as_guest
from graftwork.model.job import choose_device
from graftwork.registry import get_registry
from graftwork.run import files
from graftwork.run.tensor_file import TensorFile
from graftwork.testing.names import unused_name

USUAL_CAUSES = {
    "settings are described": 'A field was declared without `setting(default, "description")`.',
    "every name is one that graftwork uses": "A method is misspelt. If it is a helper, start its name with `_`.",
    "the entry point imports no torch": 'The entry-point module imports the component. Name it: "module:Class".',
    "it trains": "A method raised, or returned the wrong thing. Its traceback is shown above this one.",
    "what `fit` learns is in the assets": "`fit` runs on an instance of its own. Store the result in `self.assets`.",
    "every layer belongs to the model": (
        "Layers in a plain list or dict are not trained, saved or moved. Use `nn.ModuleList` or `nn.ModuleDict`."
    ),
    "`collate` draws nothing": "Random crops, noise or shuffling belong in `augment`, or draw from `item.generator()`.",
    "the loss falls": "The learning rate in `defaults` is far off, or the loss does not depend on the labels as meant.",
    "every trainable weight gets a gradient": "A layer is built and never used, or is detached. Remove or freeze it.",
    "micro-batches do not change the gradient": (
        "A term is a mean, `counts` does not count what it sums, a draw does not come from `step.generators()`, "
        "some dropout ignores `task.dropout=0`, or the loss couples examples without `coupled = True`."
    ),
    "an example does not depend on its neighbours": (
        "Padding is not masked, or attention, a convolution or a norm reaches across packed sequences."
    ),
    "resume is exact": (
        "Something changes during training that is not a parameter, a buffer or in the optimizer's `state`: "
        "a counter on `self`, a generator of its own, or the order of a set."
    ),
    "`evaluate` gives the same on two processes": (
        "It works on `context.share`, and does not combine the parts with `context.gather` in every process; "
        "or it takes a mean of the processes' means."
    ),
    "a moved run predicts without its data": "`build` or `predict` reads the data, or a path that `fit` stored.",
    "each export verifies": "The exporter leaves something out, or writes the model unmerged.",
    "it starts as the identity": "Every new weight starts at random. One factor of each update must start at zero.",
    "it trains only what it says": (
        "`attach` unfroze or replaced a weight of the base model, adapted a layer that no target names, "
        "or added a parameter that the forward pass never uses."
    ),
    "it saves and loads": "Some training state is not a parameter or buffer, or eval mode alters weights.",
    "it merges to equal outputs": "`merge` drops a scale or bias, leaves its layers in, or writes to a tied weight.",
    "it descends": "The update has the wrong sign, or ignores each group's `lr`.",
    "it runs a step": "`torch_device`, `precisions` or `session` claims something that this machine cannot do.",
}


class Broken(Exception):
    """What was seen; `rule` adds the rest."""


@contextmanager
def rule(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        seen = str(error) if isinstance(error, Broken | graftwork.UserError) else first_line(error)
        message = f"Broken rule: {name}.\n  Seen: {seen}\n  Usual cause: {USUAL_CAUSES[name]}"
        raise AssertionError(message) from (None if isinstance(error, Broken) else error)


@contextmanager
def scratch_environment() -> Iterator[Path]:
    """A scratch folder with a cache of its own, and no messages."""
    log, cache = logging.getLogger("graftwork"), os.environ.get("GRAFTWORK_CACHE")
    level = log.level
    with as_guest(), keeping_generators(choose_device("cpu")), files.scratch_folder() as folder:
        log.setLevel(logging.ERROR)
        os.environ["GRAFTWORK_CACHE"] = str(folder / "cache")
        try:
            yield folder
        finally:
            log.setLevel(level)
            del os.environ["GRAFTWORK_CACHE"]
            os.environ.update({} if cache is None else {"GRAFTWORK_CACHE": cache})


def check_offer(kind: str, component: str | type) -> str:
    """The rules for every component. Returns its name."""
    name = component if isinstance(component, str) else graftwork.register(component)
    offer = get_registry().find(kind, name)
    loaded = offer.load()
    with rule("settings are described"):
        for attribute in ("Settings", "PredictOptions", "EvaluateOptions"):
            settings = getattr(loaded, attribute, graftwork.Settings)
            if not issubclass(settings, graftwork.Settings):
                raise Broken(f"{attribute} is not a subclass of graftwork.Settings, so misspelt keys would pass")
            if bare := [key for key, field in settings.model_fields.items() if not field.description]:
                raise Broken(f"{attribute}.{bare[0]} has no description")
    with rule("every name is one that graftwork uses"):
        if cause := unused_name(loaded):
            raise Broken(cause)
    with rule("the entry point imports no torch"):
        if offer.plugin.version and offer.plugin.module:  # a single file has no entry point
            code = "import sys; sys.path[:] = sys.argv[2:]; __import__(sys.argv[1]); print('torch' in sys.modules)"
            done = subprocess.run(
                [sys.executable, "-c", code, offer.plugin.module.__name__, *sys.path], capture_output=True, text=True
            )
            if done.stdout.split()[-1:] != ["False"]:
                raise Broken(
                    done.stderr[-500:] if done.returncode else f"importing {offer.plugin.module.__name__} loads torch"
                )
    return name


def check_resume(task: str, folder: Path, arguments: Mapping[str, Any], settings: Mapping[str, Any]) -> graftwork.Run:
    """Returns the run that was never stopped."""
    settings = {**settings, "train.steps": 4, "train.evaluate_every": 0}
    with rule("it trains"):
        whole = graftwork.train(task, **arguments, out=folder / "whole", settings=settings)
    with rule("resume is exact"):
        pause = {"train.minutes": 1e-9}  # after one step
        graftwork.train(task, **arguments, out=folder / "stopped", settings={**settings, **pause})
        graftwork.resume(folder / "stopped", settings=pause)
        stopped = graftwork.resume(folder / "stopped")
        require_close(
            *(TensorFile(run.checkpoints()[4] / "model.safetensors") for run in (whole, stopped)), tolerance=0
        )
    return whole


def require_close(first: Mapping[str, Tensor], second: Mapping[str, Tensor], *, tolerance: float) -> None:
    """Within `tolerance` of the largest entry of all; 0 means equal."""
    if first.keys() != second.keys():
        raise Broken(f"{min(first.keys() ^ second.keys())} is on one side only")
    scale = max((float(tensor.double().abs().max()) for tensor in first.values() if tensor.numel()), default=0.0)
    for name, tensor in first.items():
        other = second[name]
        if tensor.shape != other.shape:
            raise Broken(f"{name} has shape {list(tensor.shape)}, then {list(other.shape)}")
        if not torch.allclose(tensor.double(), other.double(), rtol=0, atol=tolerance * scale):
            difference = (tensor.double() - other.double()).abs().max()
            raise Broken(f"{name} differs by {difference:.3g}, where the largest value is {scale:.3g}")
