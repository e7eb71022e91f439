"""`doctor`."""

from __future__ import annotations

import platform
import sys

from graftwork.cli import options
from graftwork.errors import UserError, first_line
from graftwork.progress import readable_size
from graftwork.registry import Offer, get_registry, kernel_version


def doctor() -> None:
    """Check the installation: devices, plugins and every component. Exits with 2 if one is broken."""
    import torch

    from graftwork.data.unpacked import cache_root

    registry = get_registry()
    print(f"graftwork {kernel_version()}, Python {platform.python_version()}, torch {torch.__version__}")
    cached = sum(file.stat().st_size for file in cache_root().rglob("*") if file.is_file())
    print(f"Cache: {cache_root()} ({readable_size(cached)}; safe to delete between runs)")

    problems = {id(plugin): list(plugin.problems) for plugin in registry.plugins}
    devices = []
    for offer in registry.offers:
        try:
            registry.find(offer.kind, offer.component.name)
            offer.load()
            if offer.kind == "device" and offer.component.name != "auto":
                devices.append((offer.component.name, _describe_device(offer)))
        except Exception as error:
            problems[id(offer.plugin)].append(str(error) if isinstance(error, UserError) else first_line(error))
    print("\nDevices")
    options.print_table(devices, "  ")

    print("\nPlugins")
    rows = []
    for plugin in registry.plugins:
        verdicts = [f"BROKEN: {problem}" for problem in problems[id(plugin)]]
        state = "turned off by GRAFTWORK_DISABLE" if plugin.disabled else "ok"
        rows += [(plugin.distribution, plugin.version, verdict) for verdict in verdicts or [state]]
    options.print_table(list(dict.fromkeys(rows)), "  ")  # a distribution may have several entry points
    if any(problems.values()):
        print("\nUpdate or uninstall what is broken, or turn it off with GRAFTWORK_DISABLE=NAME,NAME.")
        sys.exit(2)


def _describe_device(offer: Offer) -> str:
    cls = offer.load()
    device = cls(cls.Settings())
    reason = device.unavailable()
    return f"not available: {reason}" if reason else f"works; {device.describe()}"
