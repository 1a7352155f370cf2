"""Runs slices on a trainable: building, reusing, loading, seeding, stepping and saving it."""

import copy
import gc
import math
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tune.cluster.ray_node import NODE_VARIABLE, NodeSpec
from hpc_tune.config import Experiment
from hpc_tune.core import context
from hpc_tune.core.errors import suggest
from hpc_tune.core.model import Role, derive_seed
from hpc_tune.core.space import Config, assign, lookup
from hpc_tune.storage.cache import Cache
from hpc_tune.tune.guest import Guest, Stay

# An optimizer's name for a setting, and what configs call it.
_OPTIMIZER_KEYS = {
    "lr": ("lr", "learning_rate"),
    "momentum": ("momentum",),
    "weight_decay": ("weight_decay", "wd"),
}


class TrainableError(Exception):
    """The trainable broke its contract."""


class GroupError(Exception):
    """A member of an exact trial has gone, or cannot be reached."""


@dataclass(frozen=True)
class Order:
    """A slice, as a worker needs it."""

    id: int
    trial: int  # whose seeds to use
    config: Config
    start: int
    steps: int
    checkpoint: str  # the name for what it ends in
    source: str | None = None
    holders: tuple[str, ...] = ()
    seconds: float = math.inf
    long_step: float = math.inf
    role: Role | None = None


@dataclass
class Result:
    metrics: list[dict[str, float]] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    nbytes: int = 0
    build_seconds: float = 0.0
    load_seconds: float = 0.0
    save_seconds: float = 0.0
    finished: bool = False
    saved: bool = True
    warnings: list[str] = field(default_factory=list)
    share: float = 1.0  # these three as in SliceDone
    waited: float = 0.0
    divergence: float = 0.0


class Host:
    def __init__(
        self,
        build: Callable[[Config], Any] | Guest,
        experiment: Experiment,
        cache: Cache,
        device: str,
        artifacts: Path | None = None,
    ) -> None:
        """`artifacts` is where Tune's trainables get their folders; with none, they are lost."""
        self._build = build
        self._artifacts = artifacts
        self._experiment = experiment
        self._cache = cache
        self._device = device
        self._mutable = [key for key, domain in experiment.domains.items() if domain.mutate]
        self._latest: dict[str, float] | None = None  # a Tune function's last result
        self._overdue = False  # the last slice could not be saved
        self._member = 0, 1  # the rank, and the number of members
        self._instance: Any = None
        self._config: Config = {}
        self.holds: str | None = None  # the checkpoint that the instance's state equals

    def run(self, order: Order, stepped: Callable[[int, float], bool], began: float) -> Result:
        """`stepped` hears of each step and says whether to go on; `began` is on perf_counter."""
        try:
            result = self._prepare(order)
            self._train(order, result, stepped, began + order.seconds)
            mark = time.perf_counter()
            if isinstance(self._instance, Guest):
                self._save_guest(self._instance, order, result)
            else:
                result.nbytes = self._cache.save(order.checkpoint, self._instance.state_dict())
            result.save_seconds = time.perf_counter() - mark
        except BaseException:
            self.holds = None
            self.close(quietly=True)  # whatever broke may have left it unfit for another trial
            raise
        self.holds = order.checkpoint
        return result

    def close(self, quietly: bool = False) -> None:
        instance, self._instance, self.holds = self._instance, None, None
        try:
            if callable(close := getattr(instance, "close", None)):
                close()
        except Exception:
            if not quietly:
                raise
        if instance is not None and self._device != "cpu":
            del instance, close
            gc.collect()  # two models may not fit on the GPU
            sys.modules["torch"].cuda.empty_cache()

    def _prepare(self, order: Order) -> Result:
        result = Result()
        stays = order.source is not None and order.source == self.holds
        if stays and order.config == self._config:
            return result
        mark = time.perf_counter()
        state = self._cache.load(order.source, self._device) if order.source else None
        result.load_seconds = time.perf_counter() - mark
        self._seed(order.trial, order.start, "build")
        if isinstance(self._build, Guest):
            mark = time.perf_counter()
            self._receive(self._build, order, state)
            took = time.perf_counter() - mark
            result.build_seconds = 0.0 if state else took
            result.load_seconds += took if state else 0.0
        else:
            self._build_and_load(self._build, order, state, result)
        self._config = order.config
        result.warnings = self._disagreements()
        return result

    def _receive(self, guest: Guest, order: Order, state: Any) -> None:
        asked = self._experiment.resources
        gpus = asked.gpus or float(self._device != "cpu")
        stay = Stay(
            order.config,
            order.trial,
            order.start,
            self._experiment.metric,
            {"CPU": asked.cpus or 1, "GPU": gpus},
            _scratch(),
            self._artifacts,
            lambda: self._seed(context.current.trial, context.current.step, "step"),
        )
        self._instance, self._overdue = guest, False
        self._latest = state["tune"]["metrics"] if state else None
        guest.begin(stay, state)

    def _save_guest(self, guest: Guest, order: Order, result: Result) -> None:
        rules, method = self._experiment.rules, self._experiment.search.method
        step, obstacle = order.start + len(result.metrics), guest.obstacle
        value = result.metrics[-1][self._experiment.metric]
        last = result.finished or step >= rules.steps or rules.hits_target(value)
        if obstacle and rules.population and rules.is_boundary(step) and not last:
            raise TrainableError(
                cannot_evolve(f"{obstacle} at step {step}", method, rules.interval)
            )
        if obstacle and not guest.has_moved_before and (last or rules.is_boundary(step)):
            result.warnings.append(
                f"{obstacle}. While that is so, a trial stays on the worker where it began, "
                "however slow, and starts again from step 0 after a preemption or a resume"
            )
        state = guest.save() if last or not obstacle else None
        result.saved = state is not None
        self._overdue = state is None
        if state:
            state["tune"]["metrics"] = result.metrics[-1]
            result.nbytes = self._cache.save(order.checkpoint, state)

    def _build_and_load(
        self, build: Callable[[Config], Any], order: Order, state: Any, result: Result
    ) -> None:
        if order.source is None or not self._fits(order.config):
            mark = time.perf_counter()
            self.close()
            self._instance = build(copy.deepcopy(order.config))
            self._instance.configure(copy.deepcopy(order.config))
            result.build_seconds = time.perf_counter() - mark
        if order.source:
            mark = time.perf_counter()
            self._load(state, order)
            self._instance.configure(copy.deepcopy(order.config))
            result.load_seconds += time.perf_counter() - mark

    def _fits(self, config: Config) -> bool:
        if self._instance is None:
            return False
        # A searcher may add keys of its own, so it is the mutable ones that are left out.
        mutated = copy.deepcopy(self._config)
        for key in self._mutable:
            assign(mutated, key, lookup(config, key))
        return mutated == config

    def _load(self, state: Any, order: Order) -> None:
        try:
            self._instance.load_state_dict(state)
        except Exception as error:
            names = [".".join(k) for k, d in self._experiment.domains.items() if d.mutate]
            if names:
                error.add_note(
                    f"The state at step {order.start} does not fit this instance. If one of "
                    f"{', '.join(names)} decides the model's shape, give it `mutate: false`."
                )
            raise

    def _train(
        self, order: Order, result: Result, stepped: Callable[[int, float], bool], deadline: float
    ) -> None:
        experiment = self._experiment
        guest = self._instance if isinstance(self._instance, Guest) else None
        mark = time.perf_counter()
        for done in range(1, order.steps + 1):
            self._seed(order.trial, order.start + done - 1, "step")
            returned = self._instance.step()
            if returned is None and guest:
                if result.metrics:
                    result.finished = True
                    return
                if self._latest is None:
                    raise TrainableError(f"{guest.name} ended without calling tune.report()")
                returned = self._latest | {"done": True}  # a slice has at least one result
            self._latest = metrics = _numbers(returned, experiment.metric)
            now = time.perf_counter()
            took, mark = now - mark, now
            result.metrics.append(metrics)
            result.step_seconds.append(took)
            result.finished = _says_done(returned.get("done"))
            if not stepped(done, took) or result.finished or took >= order.long_step:
                return
            if now + took > deadline or experiment.rules.hits_target(metrics[experiment.metric]):
                return
            if guest and self._overdue and not guest.obstacle:
                return  # the first chance to give the trial back to the scheduler

    def _step_seed(self, trial: int, step: int, purpose: str) -> tuple[object, ...]:
        return self._experiment.seed, purpose, trial, step

    def _seed(self, trial: int, step: int, purpose: str) -> None:
        seed = derive_seed(*self._step_seed(trial, step, purpose))
        context.current = context.Context(trial, step, self._device, seed, *self._member)
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            # torch.manual_seed visits every kind of device, which costs more than a short step.
            torch.default_generator.manual_seed(seed)
            if self._device != "cpu":
                torch.cuda.manual_seed_all(seed)

    def _disagreements(self) -> list[str]:
        """Loading an optimizer's state restores old settings, unless `configure` resets them."""
        torch = sys.modules.get("torch")
        owner, method = self._instance, "configure()"
        if isinstance(owner, Guest):
            owner, method = owner.trainable, "load_checkpoint(), after loading"
        attributes = getattr(owner, "__dict__", {}).values()
        optimizers = [a for a in attributes if torch and isinstance(a, torch.optim.Optimizer)]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        warnings = []
        for key in self._experiment.domains:
            wanted = lookup(self._config, key)
            setting = next((s for s, names in _OPTIMIZER_KEYS.items() if key[-1] in names), "")
            # A schedule moves the rate away from the one that it was given, its `initial_lr`.
            held = [g[k] for g in groups for k in (setting, f"initial_{setting}") if k in g]
            comparable = held and isinstance(wanted, int | float)
            if comparable and not any(math.isclose(float(h), wanted, rel_tol=1e-6) for h in held):
                warnings.append(
                    f"the optimizer's {setting} is not the config's {'.'.join(key)}, so tuning it "
                    f"may do nothing; set it in optimizer.param_groups in {method}"
                )
        return warnings


def cannot_evolve(obstacle: str, method: str, interval: int) -> str:
    return (
        f"{obstacle}, and {method} must copy trials; save and restore a checkpoint every "
        f"{interval} step(s), which is search.interval, or use asha, random, grid or optuna"
    )


def _scratch() -> Path:
    """In a run, a folder that is swept with the node's cache, even after a kill."""
    if NODE_VARIABLE in os.environ:
        return Path(NodeSpec.from_json(os.environ[NODE_VARIABLE]).cache)
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())


def _says_done(flag: Any) -> bool:
    return (flag.item() if getattr(flag, "ndim", None) == 0 else flag) is True


def _numbers(returned: Any, metric: str) -> dict[str, float]:
    if not isinstance(returned, Mapping):
        got = type(returned).__name__
        raise TrainableError(f'step() must return a dict such as {{"{metric}": 0.9}}, not {got}')
    if metric not in returned:
        hint = suggest(metric, map(str, returned)) if returned else "it was empty"
        raise TrainableError(f'the result of step() has no metric "{metric}"; {hint}')
    numbers = {}
    for name, value in returned.items():
        if name == "done" != metric and isinstance(value, bool | np.bool_):
            continue
        try:
            if isinstance(value, str):
                raise TypeError
            numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            if name == metric:
                raise TrainableError(f'the metric "{metric}" is not a number: {value!r}') from None
    return numbers
