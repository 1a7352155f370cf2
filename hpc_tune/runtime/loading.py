"""Imports a trainable from the run's copy of the source."""

import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from functools import reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from hpc_tune.core import parcel
from hpc_tune.core.errors import InputError, suggest

METHODS = "configure", "step", "state_dict", "load_state_dict"
in_trainable_process = False  # where `hpc_tune.run` at a module's top level must not start a run


class _FrozenSource:
    """Code comes from the copy, while `__file__` names the original, beside which the data lies."""

    def __init__(self, folder: Path, copy: Path) -> None:
        self._folder, self._copy = folder, copy

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        return self.redirect(spec) if spec and spec.has_location else None

    def redirect(self, spec: ModuleSpec) -> ModuleSpec:
        origin = Path(spec.origin or "")
        root = next((r for r in (self._copy, self._folder) if origin.is_relative_to(r)), None)
        if root and origin.suffix == ".py":
            relative = origin.relative_to(root)
            if (self._copy / relative).is_file():
                spec.loader = SourceFileLoader(spec.name, str(self._copy / relative))
                spec.origin = str(self._folder / relative)
                if spec.submodule_search_locations is not None:
                    places = (self._copy / relative.parent, self._folder / relative.parent)
                    spec.submodule_search_locations = [str(place) for place in places]
        return spec


def import_trainable(reference: str, folder: Path, copy: Path) -> Any:
    """Also makes `folder` the working directory, where it still exists."""
    global in_trainable_process
    in_trainable_process = True
    target, _, name = reference.rpartition(":")
    os.chdir(folder if folder.is_dir() else copy)
    source = _FrozenSource(folder, copy)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), source)
    sys.path[:0] = [str(copy), str(folder)]
    if target == parcel.PYTHON:
        return parcel.unwrap((copy / parcel.TRAINABLE_FILE).read_bytes())
    if target.endswith(".py"):
        module = _import_file(Path(os.path.normpath(folder / target)), source, folder, copy)
    else:
        module = importlib.import_module(target)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        defined = [key for key, value in vars(module).items() if callable(value)]
        hint = f"; {suggest(name, defined)}" if defined else ""
        raise InputError(f'{target} defines no "{name}"{hint}') from None


def _import_file(path: Path, source: _FrozenSource, folder: Path, copy: Path) -> ModuleType:
    if path.is_relative_to(folder):
        parts = path.relative_to(folder).with_suffix("").parts
        sys.path[:0] = [str(copy.joinpath(*parts[:-1])), str(path.parent)]
        if len(parts) > 1 and (path.parent / "__init__.py").exists():
            return importlib.import_module(".".join(parts))
    else:
        sys.path.insert(0, str(path.parent))
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_trainable"
    spec = spec_from_file_location(name, path)
    assert spec
    spec = source.redirect(spec)
    assert spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def check_methods(name: str, present: Sequence[str]) -> None:
    if missing := [method for method in METHODS if method not in present]:
        lacks = ", ".join(f"{method}()" for method in missing)
        raise InputError(f"{name} lacks {lacks}; a trainable has {', '.join(METHODS)}")


def is_for_tune(found: Any) -> bool:
    if inspect.isclass(found):
        return any(base.__module__.startswith("ray.tune.") for base in found.__mro__)
    return callable(found)


def as_trainable(found: Any, reference: str) -> Any:
    """What a Host takes: a class of our own kind, or a Guest for one of Tune's trainables."""
    if is_for_tune(found):
        try:
            from hpc_tune.tune.trainables import as_guest
        except ImportError as error:
            raise InputError(
                f"{reference} is not a class with {', '.join(METHODS)}, so it needs Ray Tune "
                f"({error}); pip install 'hpc_tune[tune]'"
            ) from None
        return as_guest(found, reference.removeprefix(f"{parcel.PYTHON}:"))
    if not inspect.isclass(found):
        raise InputError(
            f"{reference} is not a class or a function; a trainable has {', '.join(METHODS)}"
        )
    check_methods(reference, [m for m in METHODS if callable(getattr(found, m, None))])
    return found
