"""Methods and attributes that their author expects graftwork to use, and that it never would."""

from __future__ import annotations

import difflib
import inspect
import re
from contextlib import suppress

_INSTEAD_OF_LIGHTNINGS = {
    r"configure_optimizers": "Put `optimizer` and `schedule` in `defaults`; see also `parameter_groups` and `phases`",
    r"training_step": "Write `loss`",
    r"(validation|test)_step|on_(validation|test)_\w+": "Validation calls `loss`. For more metrics, write `evaluate`",
    r"predict_step": "Write `predict`",
    r"\w+_dataloader|prepare_data|setup": "Write `read`, `prepare` and `collate`",
    r"configure_model|forward": "Return the model from `build`",
    r"on_(train|fit|before|after|save|load)_\w+": "See `before_epoch`, `after_step` and `checkpoint_state`",
}


def unused_name(cls: type) -> str | None:
    """What is wrong with the first such name. One that the class's own code uses is a helper, and passes."""
    own = [each for each in cls.__mro__ if each.__module__.partition(".")[0] not in ("graftwork", "abc", "builtins")]
    contract = {name for each in cls.__mro__ if each not in own for name in vars(each)}
    source = ""
    for each in own:
        with suppress(OSError, TypeError):  # defined in a notebook
            source += inspect.getsource(each)
    for each in own:
        for name in vars(each):
            if name.startswith("_") or name in contract or re.search(rf"\.{name}\b", source):
                continue
            for pattern, advice in _INSTEAD_OF_LIGHTNINGS.items():
                if re.fullmatch(pattern, name):
                    return f"`{name}` is Lightning's name, and graftwork never calls it. {advice}"
            if meant := difflib.get_close_matches(name, contract - vars(each).keys(), n=1, cutoff=0.82):
                return f"graftwork never uses `{name}`. Did you mean `{meant[0]}`?"
    return None
