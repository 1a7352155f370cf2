"""The contract with a trainable, without Ray."""

import time

import pytest
import torch

import hpc_tune
from hpc_tune.config import Experiment
from hpc_tune.runtime.hosting import Host, Order, TrainableError
from hpc_tune.storage.cache import Cache

SPACE = {"lr": {"uniform": [0, 1]}, "width": {"choice": [2, 3], "mutate": False}}
A, B = {"lr": 0.5, "width": 2}, {"lr": 0.25, "width": 2}


class Model:
    calls = None

    def __init__(self, config):
        self.calls.append("build")
        self.net = torch.nn.Linear(config["width"], 1)
        self.optimizer = torch.optim.Adam(self.net.parameters(), lr=config["lr"])

    def configure(self, config):
        self.calls.append("configure")
        self.optimizer.param_groups[0]["lr"] = config["lr"]

    def step(self):
        self.optimizer.zero_grad()
        loss = self.net(torch.randn(self.net.in_features)).square().sum()
        loss.backward()
        self.optimizer.step()
        lr, here = self.optimizer.param_groups[0]["lr"], hpc_tune.context()
        return {"loss": loss, "lr": lr, "at": here.step, "note": "not a number"}

    def state_dict(self):
        return {"net": self.net.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.calls.append("load")
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])

    def close(self):
        self.calls.append("close")


@pytest.fixture
def host(tmp_path):
    Model.calls = []

    def make(build=Model, metric="loss", space=SPACE):
        settings = {"trainable": "a:B", "metric": metric, "mode": "min", "steps": 9, "space": space}
        return Host(build, Experiment(**settings), Cache([tmp_path], 2**30), "cpu")

    return make


def run(host, name, config=A, source=None, start=0, steps=2, trial=0, go_on=True, **more):
    order = Order(1, trial, config, start, steps, name, source, **more)
    return host.run(order, lambda *_: go_on, time.perf_counter())


def test_a_trial_that_moves_gets_the_values_of_one_that_stays(host):
    stayed = run(host(), "whole", steps=4).metrics
    other = host()
    run(other, "another", trial=7)
    moved = run(host(), "half").metrics + run(other, "rest", source="half", start=2).metrics
    assert moved == stayed
    assert [row["at"] for row in moved] == [0, 1, 2, 3]


def test_clone_trains_with_the_mutated_learning_rate(host):
    worker = host()
    run(worker, "donor")
    result = run(worker, "clone", B, source="donor", start=2, trial=1)
    assert result.metrics[0]["lr"] == 0.25
    assert not result.warnings


def test_an_optimizer_that_disagrees_with_the_config_is_warned_of(host):
    worker = host(type("Forgetful", (Model,), {"configure": lambda self, config: None}))
    assert not run(worker, "donor").warnings
    assert "optimizer's lr is not" in run(worker, "clone", B, source="donor", start=2).warnings[0]


def test_an_instance_is_reused_unless_a_fixed_value_differs_or_a_trial_is_new(host):
    def calls(*args, **options):
        Model.calls.clear()
        run(worker, *args, **options)
        return Model.calls

    worker, wide = host(), {"lr": 0.1, "width": 3}
    assert calls("wide", wide) == ["build", "configure"]
    assert calls("a") == ["close", "build", "configure"]
    assert calls("a2", source="a", start=2) == []
    assert calls("b", B, source="a", start=2) == ["load", "configure"]
    rebuilt = ["close", "build", "configure", "load", "configure"]
    assert calls("wide2", wide, source="wide", start=2) == rebuilt


def test_a_state_that_does_not_fit_suggests_mutate_false(host):
    worker = host(space=SPACE | {"width": {"choice": [2, 3]}})
    run(worker, "wide", {"lr": 0.1, "width": 3})
    run(worker, "narrow")
    with pytest.raises(RuntimeError, match="give it `mutate: false`"):
        run(worker, "next", {"lr": 0.1, "width": 3}, source="wide", start=2)


@pytest.mark.parametrize(
    ("metric", "message"), [("los", 'did you mean "loss"'), ("note", "is not a number")]
)
def test_a_missing_or_odd_metric_is_named(host, metric, message):
    with pytest.raises(TrainableError, match=message):
        run(host(metric=metric), "c")


@pytest.mark.parametrize("why", [{"go_on": False}, {"seconds": 0.0}, {"long_step": 0.0}])
def test_a_slice_that_is_cut_short_still_takes_one_step(host, why):
    assert len(run(host(), "c", steps=5, **why).metrics) == 1
