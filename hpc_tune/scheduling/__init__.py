"""Where and for how long: the fusion scheduler, its baselines and its speed estimates."""

from hpc_tune.core.events import Decision, Event, Run
from hpc_tune.core.state import Scheduler, State


class FirstCome:
    """The trial that has waited longest takes the first free worker, for a generation."""

    def observe(self, state: State, event: Event, now: float) -> None:
        pass

    def decide(self, state: State, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        idle = list(state.idle.values())
        for trial in state.ready.values():
            if worker := next((w for w in idle if state.allows(trial, w)), None):
                idle.remove(worker)
                decisions.append(Run(trial.id, worker.id, state.room(trial)))
        return decisions

    def speed(self, worker: str) -> float | None:
        return None


def make_scheduler(name: str = "fusion") -> Scheduler:
    return FirstCome()
