import math
import statistics
from random import Random

import pytest

from benchmarks.simulated import UNEVEN, final_loss, unranked
from benchmarks.simulated_problems import NoisyDescent, Toy
from hpc_tune.core.model import Checkpoint, Rules, Segment, Trial
from hpc_tune.core.space import Choice, Constant, Range
from hpc_tune.scheduling import make_scheduler
from hpc_tune.search.base import Clone, Fate, Search
from hpc_tune.search.pbt import PBT
from hpc_tune.simulation import Cluster, Simulation, Workload
from tests.simulation.kit import SPACE, nodes_at, pbt_rules, simulation


def scored(values, trials=None):
    search = PBT(SPACE, pbt_rules(trials or len(values), 0), seed=0)
    population = []
    for number, value in enumerate(values):
        trial = Trial(number, Segment(number, None, 0, number, search.propose(number)), reached=10)
        search.record(trial, Checkpoint(f"c{number}", trial.segment, 10, value))
        population.append(trial)
    return search, population


@pytest.mark.parametrize(
    ("values", "donors"),
    [
        ([0.5], [None]),
        ([0.1, 0.5], ["c1", None]),
        ([0.3, 0.1, 0.5], [None, "c2", None]),
        ([math.nan, 0.1, math.inf], ["c1", None, "c1"]),
        ([math.nan, math.nan], [None, None]),
        ([0.2, 0.2, 0.2, 0.2], [None] * 4),
    ],
)
def test_the_worst_become_clones_of_the_best(values, donors):
    search, trials = scored(values)
    verdicts = [search.judge(trial, len(trials), True) for trial in trials]
    assert [v.donor.id if isinstance(v, Clone) else None for v in verdicts] == donors


def test_a_trial_goes_on_unjudged_while_there_are_too_few_scores():
    search, trials = scored([0.1, 0.9], trials=12)
    assert search.judge(trials[0], 12, False) is Fate.CONTINUE


def test_mutations_stay_in_range_and_leave_zero_and_small_integers():
    space = {
        ("zero",): Range(0.0, 1.0),
        ("count",): Range(1, 4, integer=True),
        ("fixed",): Choice((1, 2, 3), mutate=False),
        ("data",): Constant("here"),
    }
    search = PBT(space, pbt_rules(4, 0), 0, resample_probability=0)
    config = {"zero": 0.0, "count": 1, "fixed": 2, "data": "here"}
    donor = Checkpoint("c", Segment(0, None, 0, 0, config), 10, 1.0)
    children = [search.explore(donor, Random(seed)) for seed in range(30)]
    assert {child["count"] for child in children} == {1, 2}
    assert min(child["zero"] for child in children) == 0 < max(c["zero"] for c in children)
    assert {(child["fixed"], child["data"]) for child in children} == {(2, "here")}


class FirstIsWorst(Workload):
    def initial(self, trial, config):
        return float(trial)

    def step(self, state, config, trial, step):
        return state, state


@pytest.mark.parametrize("staleness", [1, None])
def test_no_trial_escapes_selection_by_always_being_first(staleness):
    rules, scheduler = pbt_rules(4, staleness), make_scheduler("first-come")
    sim, journal = simulation(rules, nodes_at(9, 1, 1, 1), FirstIsWorst(), scheduler=scheduler)
    sim.run()
    starts = [r["start"] for r in journal if r["kind"] == "segment" and r["trial"] == 0]
    assert 0 < starts[1] <= (30 if staleness else 50)


@pytest.mark.parametrize("staleness", [0, 1])
def test_the_toy_problem_is_solved_with_pbt_and_not_without(staleness):
    def best(method, seed):
        population = method is PBT
        search = method(
            Toy.space, Rules(2, 200, 4, staleness if population else None, population), seed
        )
        search.propose = lambda trial: {"h0": float(trial), "h1": 1.0 - trial}
        sim = Simulation(search, Cluster(nodes_at(2, 1)), make_scheduler("two-class"), Toy())
        sim.run()
        return sim.driver.state.best.value

    assert statistics.median(best(PBT, seed) for seed in range(5)) == pytest.approx(1.2, abs=0.01)
    assert best(Search, 0) < 0.4


def test_staleness_1_finds_results_as_good_as_staleness_0():
    def means(method, staleness):
        rules = Rules(5, 100, 10, staleness, method is PBT, maximise=False)
        runs = [
            final_loss(method(NoisyDescent.space, rules, seed), unranked(UNEVEN, seed), seed)
            for seed in range(40)
        ]
        return [statistics.mean(column) for column in zip(*runs, strict=True)]

    (exact, clones), (stale, stale_clones) = means(PBT, 0), means(PBT, 1)
    unevolved, _ = means(Search, None)
    assert exact < unevolved - 0.5
    assert stale - exact < 0.15 * (unevolved - exact)
    assert stale_clones > 0.85 * clones
