"""A host whose worker can also be a member of a fused trial."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hpc_tune.core.model import Role
from hpc_tune.core.space import Config
from hpc_tune.runtime import merging, team
from hpc_tune.runtime.group import Group, Notices
from hpc_tune.runtime.hosting import GroupError, Host, Order, Result, TrainableError
from hpc_tune.runtime.sharing import Sharing

Stepped = Callable[[int, float], bool]


@dataclass(frozen=True)
class Surroundings:
    ip: str
    notices: Callable[[Role], Notices]
    aborted: Callable[[int], bool]  # by order


class MemberHost(Host):
    def __init__(self, surroundings: Surroundings, *args: Any) -> None:
        super().__init__(*args)
        self._surroundings = surroundings
        self._group: tuple[int, Group] | None = None

    def run(self, order: Order, stepped: Stepped, began: float) -> Result:
        role = order.role
        self._member = (role.rank, len(role.crew)) if role and role.crew else (0, 1)
        if role and role.kind == "merge":
            return self._merge(order, role)
        if role and role.kind == "exact":
            return self._run_exact(order, role, stepped, began)
        if role and role.inputs:
            self.holds = None  # the instance has the source, but not the way beyond it
        return super().run(order, stepped, began)

    def _build_and_load(
        self, build: Callable[[Config], Any], order: Order, state: Any, result: Result
    ) -> None:
        role, mark = order.role, time.perf_counter()
        if role and role.inputs and self._cache.has(before := role.inputs[0].checkpoint):
            state = merging.look_ahead(state, self._cache.load(before, self._device), role.momentum)
            result.load_seconds += time.perf_counter() - mark
        super()._build_and_load(build, order, state, result)

    def _step_seed(self, trial: int, step: int, purpose: str) -> tuple[object, ...]:
        """Loose members draw different data. Exact ones draw the same, and share it."""
        apart = purpose == "step" and team.current is None and self._member[0]
        return *super()._step_seed(trial, step, purpose), *([self._member[0]] if apart else [])

    def _merge(self, order: Order, role: Role) -> Result:
        cache, mark = self._cache, time.perf_counter()
        parts = ((cache.load(part.checkpoint, self._device), part.steps) for part in role.inputs)
        state, divergence = merging.merge(parts, order.source and cache.load(order.source))
        nbytes = cache.save(order.checkpoint, state)
        return Result(nbytes=nbytes, save_seconds=time.perf_counter() - mark, divergence=divergence)

    def _run_exact(self, order: Order, role: Role, stepped: Stepped, began: float) -> Result:
        rules, metric = self._experiment.rules, self._experiment.metric
        try:
            result = self._prepare(order)
            self.holds, mark = None, time.perf_counter()
            team.current = sharing = Sharing(self._join(order, role), role.shares, self._device)
            result.build_seconds += time.perf_counter() - mark
            while len(result.metrics) < order.steps:
                mark, done = time.perf_counter(), len(result.metrics)
                one = replace(order, start=order.start + done, steps=1)
                self._train(one, result, lambda *_: True, began)
                if not sharing.syncs:
                    raise TrainableError(_NEVER_SYNCS)
                took = result.step_seconds[-1]
                ends = result.finished or rules.hits_target(result.metrics[-1][metric])
                late = took >= order.long_step or mark + 2 * took > began + order.seconds
                told = not stepped(done + 1, took)
                stop = sharing.agree_to_stop(told or late or (ends and role.rank == 0))
                result.step_seconds[-1] = time.perf_counter() - mark
                if stop:
                    break
            result.share, result.waited = sharing.mean_share, sharing.waited
            # The others' states differ in such things as batch statistics, and are not kept.
            result.saved = role.rank == 0
            if result.saved:
                mark = time.perf_counter()
                result.nbytes = self._cache.save(order.checkpoint, self._instance.state_dict())
                result.save_seconds, self.holds = time.perf_counter() - mark, order.checkpoint
        except BaseException as error:
            self._leave_group()
            self.holds = None
            if not isinstance(error, GroupError):
                self.close(quietly=True)
            raise
        finally:
            team.current = None
        return result

    def _join(self, order: Order, role: Role) -> Group:
        def aborted() -> bool:
            return self._surroundings.aborted(order.id)

        if self._group is None or self._group[0] != role.group:
            self._leave_group()
            notices, ip = self._surroundings.notices(role), self._surroundings.ip
            group = Group(notices, role.rank, len(role.crew), ip, self._device, aborted)
            self._group = role.group, group
        self._group[1].aborted = aborted
        return self._group[1]

    def _leave_group(self) -> None:
        if self._group:
            self._group[1].close()
            self._group = None


_NEVER_SYNCS = (
    "with `sync: exact`, step() must take its part of each batch with hpc_tune.share(batch), and "
    "call hpc_tune.sync_gradients(model) after backward(); `sync: loose` needs neither"
)
