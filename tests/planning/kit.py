"""Problems to plan."""

from hpc_tune.config import Experiment
from hpc_tune.planning.problem import Pool
from tests.support import TOY

FAST = Pool("fast", 1, price=6, step_seconds=0.25)
MID = Pool("mid", 2, price=2, step_seconds=0.5)
SLOW = Pool("slow", 2, price=0.2, step_seconds=1.0)


def experiment(trials=30, steps=20, **changes):
    """Over 24 trials are levelled, which simulates far faster than a search for timetables."""
    search = {"method": "pbt", "interval": 10}
    settings = TOY | {"trials": trials, "steps": steps, "search": search, "staleness": 1}
    return Experiment.model_validate(settings | {"checkpoint": {}} | changes)
