"""Tells Tune's two kinds of trainable apart, and reads what they ask for."""

import inspect
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ray import tune

from hpc_tune.core.errors import InputError
from hpc_tune.tune import private
from hpc_tune.tune.classes import ClassGuest
from hpc_tune.tune.functions import FunctionGuest
from hpc_tune.tune.guest import Guest


def as_guest(found: Any, name: str) -> Guest:
    if _is_class(found):
        if not issubclass(found, tune.Trainable):
            raise InputError(f"{name} is one of Tune's classes, but not a tune.Trainable")
        if found.step is tune.Trainable.step:
            raise InputError(f"{name} lacks step(); a tune.Trainable needs one")
        return ClassGuest(found, name)
    try:
        inspect.signature(found).bind({})
    except (TypeError, ValueError):
        raise InputError(
            f"{name} must take one argument, the config; bind others with tune.with_parameters"
        ) from None
    if inspect.iscoroutinefunction(found):
        raise InputError(f"{name} is async; wrap it in a function that calls asyncio.run")
    return FunctionGuest(found, name)


def never_moves(guest: Guest, found: Any, folder: Path) -> str | None:
    """The reason, where that is plain without running it."""
    if _is_class(found):
        return guest.obstacle
    if not inspect.isfunction(found) or "report" not in found.__code__.co_names:
        return None
    try:
        sources = [inspect.getsource(sys.modules[found.__module__]), *_own_sources(folder)]
    except (OSError, TypeError, KeyError, ValueError):
        return None
    if any("checkpoint" in source.lower() for source in sources):
        return None
    return f"{guest.name} never gives tune.report() a checkpoint"


def _own_sources(folder: Path) -> Iterable[str]:
    for module in list(sys.modules.values()):
        path = Path(getattr(module, "__dict__", {}).get("__file__") or "/")
        if (
            path.suffix == ".py"
            and path.is_relative_to(folder)
            and "site-packages" not in path.parts
        ):
            yield path.read_text(errors="replace")


def resources_of(found: Any) -> dict[str, Any]:
    """The `resources` that tune.with_resources, or default_resource_request, has asked for."""
    remedy = "pass resources={'cpus': ..., 'gpus': ...} instead"
    try:
        request = (
            found.default_resource_request({}) if _is_class(found) else private.resources_of(found)
        )
    except LookupError:
        request = Ellipsis
    if request is None:
        return {}
    if isinstance(request, dict):
        request = tune.PlacementGroupFactory([request])
    if not isinstance(request, tune.PlacementGroupFactory):
        raise InputError(f"resources that depend on the config are not supported; {remedy}")
    if len(request.bundles) > 1 or request.head_bundle_is_empty:
        raise InputError(f"a trial is one process, so it cannot have several bundles; {remedy}")
    bundle = {name.lower(): amount for name, amount in request.bundles[0].items()}
    if custom := sorted(bundle.keys() - {"cpu", "gpu", "memory"}):
        raise InputError(f'the custom resource "{custom[0]}" is not supported; {remedy}')
    resources: dict[str, Any] = {"gpus": bundle.get("gpu", 0)}
    if "cpu" in bundle:
        resources["cpus"] = -(-bundle["cpu"] // 1)
    if "memory" in bundle:
        resources["mem"] = f"{-(-bundle['memory'] // 2**20):.0f}M"
    return resources


def _is_class(found: Any) -> bool:
    return isinstance(found, type)
