"""Hosts a subclass of tune.Trainable, with no Tune controller."""

import copy
import pickle
from pathlib import Path
from typing import Any

from ray import tune

from hpc_tune.core.errors import InputError
from hpc_tune.storage.codec import StateError, flatten
from hpc_tune.tune import private
from hpc_tune.tune.checkpoints import read_folder, write_folder
from hpc_tune.tune.guest import Guest, Metrics, Stay, flatten_metrics

# What Tune adds to each result, and the journal has in its own form.
_AUTOMATIC = {
    *("config", "date", "hostname", "node_ip", "pid", "timestamp", "trial_id"),
    *("time_this_iter_s", "time_total_s", "time_since_restore"),
    *("training_iteration", "iterations_since_restore", "timesteps_since_restore"),
}


class ClassGuest(Guest):
    def __init__(self, kind: Any, name: str) -> None:
        super().__init__(name)
        self._kind = kind
        self._lacks = [
            f"{method}()"
            for method in ("save_checkpoint", "load_checkpoint")
            if getattr(kind, method) is getattr(tune.Trainable, method)
        ]

    def begin(self, stay: Stay, state: dict[str, Any] | None) -> None:
        self._stay = stay
        config = copy.deepcopy(stay.config)
        restorable = state is not None and not self._lacks
        if not (restorable and self._reset(config)):
            self.close()
            self.trainable = private.build(self._kind, config, stay, self._trial_folder(stay))
        if state and restorable:
            self._load(state)
        else:  # a finished trial that was given more steps
            for _ in range(stay.start):
                self.trainable.train()

    def step(self) -> Metrics:
        result = self.trainable.train()
        dropped = _AUTOMATIC - {self._stay.metric}
        return flatten_metrics({k: v for k, v in result.items() if k not in dropped})

    @property
    def obstacle(self) -> str | None:
        return f"{self.name} has no {' or '.join(self._lacks)}" if self._lacks else None

    @property
    def has_moved_before(self) -> bool:
        return not self._lacks

    def save(self) -> dict[str, Any] | None:
        if "save_checkpoint()" in self._lacks:
            return None
        folder = self._fresh_folder(self._stay, "saving")
        returned = self.trainable.save_checkpoint(str(folder))
        if not isinstance(returned, dict) and returned is not None and str(returned) != str(folder):
            raise InputError(
                f"{self.name}.save_checkpoint() returned {returned!r}; "
                "return a dict, or write into the folder that it is given and return None"
            )
        state = {"files": read_folder(folder), "dict": None, "pickle": None}
        self._fresh_folder(self._stay, "saving")
        inner: dict[str, Any] = state | {"counters": private.counters(self.trainable)}
        if isinstance(returned, dict):
            try:
                flatten(returned)
                inner["dict"] = returned
            except StateError:
                inner["pickle"] = private.pickled(returned)
        return {"tune": inner}

    def close(self) -> None:
        trainable, self.trainable = self.trainable, None
        try:
            if trainable is not None:
                trainable.stop()
        finally:
            del trainable
            super().close()

    def _reset(self, config: dict[str, Any]) -> bool:
        if self.trainable is None or self._kind.reset_config is tune.Trainable.reset_config:
            return False
        folder = self._trial_folder(self._stay)
        return private.reset(self.trainable, copy.deepcopy(config), self._stay, folder)

    def _load(self, state: dict[str, Any]) -> None:
        inner = state["tune"]
        given = pickle.loads(inner["pickle"]) if inner["pickle"] else inner["dict"]
        if given is None:
            folder = self._fresh_folder(self._stay, "loaded")  # kept, as it may be read lazily
            write_folder(state, folder)
            given = str(folder)
        private.set_counters(self.trainable, inner["counters"])
        self.trainable.load_checkpoint(given)


def as_checkpoint(state: dict[str, Any], folder: Path) -> tune.Checkpoint:
    """Written to that folder as Tune would have, so that Trainable.restore takes it."""
    inner = state["tune"]
    write_folder(state, folder)
    if inner["pickle"] or inner["dict"] is not None:
        (folder / private.DICT_FILE).write_bytes(inner["pickle"] or pickle.dumps(inner["dict"]))
    return tune.Checkpoint(str(folder))
