import math
from statistics import median

import pytest

from tests.search.simulated import Hill, experiment, simulated, trials


def later_misses(method, mode="max", workload=None):
    settings = experiment(search=method, trials=40, steps=1, mode=mode)
    later = trials(simulated(settings, workload=workload))[20:]
    return [math.log10(trial.config["lr"]) + 2 for trial in later]


class Valley(Hill):
    def step(self, state, config, trial, step):
        return state, -super().step(state, config, trial, step)[1]


@pytest.mark.parametrize(("mode", "workload"), [("max", Hill()), ("min", Valley())])
def test_it_learns_where_the_best_values_are(mode, workload):
    learnt = median(map(abs, later_misses("optuna", mode, workload)))
    assert learnt < median(map(abs, later_misses("random", mode, workload))) / 2


def test_it_steers_clear_of_values_that_fail():
    class Fragile(Hill):
        def error(self, order, step):
            return "diverged" if order.segment.config["lr"] < 1e-3 else None

    assert sum(miss < -1 for miss in later_misses("optuna", workload=Fragile())) <= 5
