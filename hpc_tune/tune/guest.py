"""What a worker needs of a Tune trainable. It needs no Ray."""

import gc
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpc_tune.core.space import Config

Metrics = dict[str, Any]


@dataclass(frozen=True)
class Stay:
    """One trial's time on a worker, from its arrival there."""

    config: Config
    trial: int
    start: int  # the steps finished before it
    metric: str
    resources: dict[str, float]
    scratch: Path  # in memory, for checkpoints on their way in and out
    artifacts: Path | None  # where each trial has a folder for files of its own
    reseed: Callable[[], None]


class Guest(ABC):
    """Unlike our own trainables, it cannot always be saved, and new values may restart it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.trainable: Any = None  # the user's instance, if it has one
        self._folders: dict[str, Path] = {}

    @abstractmethod
    def begin(self, stay: Stay, state: dict[str, Any] | None) -> None:
        """Take up a trial, in place of the one before."""

    @abstractmethod
    def step(self) -> Metrics | None:
        """None if it turns out to have ended with the step before."""

    @property
    @abstractmethod
    def obstacle(self) -> str | None:
        """Why it could not go on elsewhere from this very step, if so."""

    @property
    @abstractmethod
    def has_moved_before(self) -> bool:
        """Whether it has ever been without an obstacle."""

    @abstractmethod
    def save(self) -> dict[str, Any] | None:
        """Its newest checkpoint, if it has any. Despite an obstacle it may."""

    def close(self) -> None:
        while self._folders:
            shutil.rmtree(self._folders.popitem()[1], ignore_errors=True)
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            gc.collect()  # two models may not fit on the GPU

    def _fresh_folder(self, stay: Stay, purpose: str) -> Path:
        """It replaces the last one for that purpose."""
        if old := self._folders.pop(purpose, None):
            shutil.rmtree(old, ignore_errors=True)
        stay.scratch.mkdir(parents=True, exist_ok=True)
        self._folders[purpose] = Path(tempfile.mkdtemp(prefix="tune-", dir=stay.scratch))
        return self._folders[purpose]

    def _trial_folder(self, stay: Stay) -> Path:
        root = stay.artifacts or self._folders.get("trials") or self._fresh_folder(stay, "trials")
        (root / str(stay.trial)).mkdir(parents=True, exist_ok=True)
        return root / str(stay.trial)


def flatten_metrics(result: Mapping[Any, Any], prefix: str = "") -> Metrics:
    """Tune names a nested metric by its path: "eval/loss"."""
    flat: Metrics = {}
    for name, value in result.items():
        if isinstance(value, Mapping):
            flat |= flatten_metrics(value, f"{prefix}{name}/")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
