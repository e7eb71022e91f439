"""The hooks through which any plugin adds activations and initializers.

They are called once per process, for `--help` too, so they import nothing heavy. A name offered
twice is an error that names both plugins. If a hook raises, its plugin is reported and left out.
"""

from __future__ import annotations

from graftwork import Component, hookspec


@hookspec
def graftwork_activations() -> list[Component]:
    """Register activations. Each target is called without arguments, and returns a new `nn.Module`."""
    return []


@hookspec
def graftwork_initializers() -> list[Component]:
    """Register initializers. Each target is `function(tensor, **arguments)`, and fills the tensor in place."""
    return []
