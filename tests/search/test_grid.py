import itertools

from hpc_tune.config import Experiment
from tests.search.simulated import experiment, simulated, trials

SPACE = {"lr": {"grid": [0.1, 0.01, 0.001]}, "act": {"choice": ["relu", "tanh"]}}
POINTS = sorted(itertools.product([0.1, 0.01, 0.001], ["relu", "tanh"]))


def points(settings):
    return sorted((t.config["lr"], t.config["act"]) for t in trials(simulated(settings)))


def test_each_point_is_tried_once_when_trials_is_left_out():
    stored = Experiment.model_validate(experiment(search="grid", space=SPACE).dump())
    assert points(stored) == POINTS


def test_more_trials_repeat_the_grid():
    assert points(experiment(search="grid", space=SPACE, trials=12)) == sorted(POINTS * 2)
