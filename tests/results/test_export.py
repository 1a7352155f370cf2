import csv
import json
import math

import numpy as np
import pytest
import torch

from hpc_tune.core.errors import InputError
from hpc_tune.results import export as exporting
from hpc_tune.results.export import export
from hpc_tune.results.history import History
from hpc_tune.simulation import Workload
from tests.results.made import finished_run, simulation, store


def rows(folder):
    with (folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def weights(folder):
    return torch.load(folder / "weights.pt", weights_only=True)


class Peaking(Workload):
    def step(self, state, config, trial, step):
        value = trial - abs(step + 1 - 8)
        return value, value


class Diverging(Workload):
    def step(self, state, config, trial, step):
        return state, math.nan


def test_the_best_checkpoint_is_exported_though_later_ones_are_worse(tmp_path):
    export(finished_run(tmp_path / "run", workload=Peaking()), tmp_path)
    schedule = json.loads((tmp_path / "schedule.json").read_text())
    assert (schedule["trial"], schedule["step"], schedule["value"]) == (3, 8, 3)
    assert weights(tmp_path) == {"x": 3}


def test_training_along_the_schedule_gives_the_exported_state(tmp_path):
    export(finished_run(tmp_path / "run", trials=8, steps=60), tmp_path)
    schedule = json.loads((tmp_path / "schedule.json").read_text())["schedule"]
    assert len(schedule) > 1
    state, taken = 0.0, []
    for part in schedule:
        for step in range(part["first_step"], part["last_step"] + 1):
            state, _ = Workload().step(state, part["config"], part["trial"], step - 1)
            taken.append((step, part["trial"], part["config"]["lr"], state))
    assert weights(tmp_path) == {"x": state}
    marked = [
        (int(r["step"]), int(r["trial"]), float(r["config/lr"]), float(r["score"]))
        for r in rows(tmp_path)
        if r["best_lineage"] == "1"
    ]
    assert sorted(marked) == taken


def test_the_csv_has_each_step_once_though_some_were_trained_twice(tmp_path):
    made = simulation(steps=40, search={"interval": 20}, checkpoint={"persist_every": "60s"})
    for node in ("fast1", "mid1"):
        made.backend.at(5, lambda node=node: made.backend.lose_node(node))
    assert made.run().repeated
    export(store(tmp_path / "run", made), tmp_path)
    found = [(int(row["trial"]), int(row["step"])) for row in rows(tmp_path)]
    assert found == [(trial, step) for trial in range(4) for step in range(1, 41)]


def test_weights_open_safely_whatever_the_state_holds(tmp_path):
    net = torch.nn.BatchNorm1d(2)
    state = {
        "net": net.state_dict(),
        "half": torch.ones(2, dtype=torch.bfloat16),
        "arrays": [np.arange(3, dtype=t) for t in (">f4", "u2", "u8", "q", "g", "c8")],
        "scalars": (np.float32(0.5), np.int64(7), np.bool_(True), np.float64(2), np.str_("a")),
        "odd": [np.array(["x", "y"]), np.datetime64("2020-01-02"), b"ab", b"", 1j],
        "generators": {1: np.random.RandomState(0).get_state(), 2: np.random.PCG64(0).state},
    }
    export(finished_run(tmp_path / "run", state), tmp_path)
    loaded = weights(tmp_path)
    net.load_state_dict(loaded["net"])
    assert loaded["net"]._metadata == state["net"]._metadata
    assert loaded["half"].dtype == torch.bfloat16
    assert [array.tolist() for array in loaded["arrays"]] == [[0, 1, 2]] * 6
    assert loaded["scalars"] == (0.5, 7, True, 2.0, "a")
    assert loaded["odd"][:2] == [["x", "y"], "2020-01-02"]
    assert [tensor.tolist() for tensor in loaded["odd"][2:]] == [[97, 98], [], 1j]
    assert loaded["generators"][2] == state["generators"][2]


def test_a_tune_trainable_gets_its_own_files_back(tmp_path):
    state = {"tune": {"files": {"a/model.bin": b"123"}, "dict": {"k": 1}, "pickle": None}}
    export(finished_run(tmp_path / "run", state), tmp_path)
    assert (tmp_path / "checkpoint/a/model.bin").read_bytes() == b"123"
    assert weights(tmp_path) == {"k": 1}


def test_no_cell_is_a_formula_and_numbers_stay_numbers(tmp_path):
    space = {
        "a": "=1+1",
        "b": "@SUM(A1)",
        "c": -2,
        "d": 'né,"x"\ny',
        "e": {"f": {"constant": ["-x"]}},
    }
    export(finished_run(tmp_path / "run", space=space, metric="+gain"), tmp_path)
    row = rows(tmp_path)[0]
    cells = [row[f"config/{key}"] for key in ("a", "b", "c", "d", "e.f")]
    assert cells == ["'=1+1", "'@SUM(A1)", "-2", 'né,"x"\ny', '["-x"]']
    assert "'+gain" in row


@pytest.mark.parametrize("name", ["weights.pt", "schedule.json", "results.csv"])
def test_nothing_is_overwritten(tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}: already exists"):
        export(finished_run(tmp_path / "run"), out)
    assert {path.name: path.read_text() for path in out.iterdir()} == {name: "mine"}


def test_a_failed_export_leaves_nothing_in_the_way_of_the_next(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(exporting, "_write_results", full)
    with pytest.raises(InputError, match="out: No space left"):
        export(finished_run(tmp_path / "run"), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_a_checkpoint_that_a_live_head_deletes_gives_way_to_a_newer_one(tmp_path, monkeypatch):
    made = simulation(steps=40)
    while made.backend.now() < 8:
        made.driver.turn()
    run = store(tmp_path / "run", made)
    looks = [History(run)]
    made.run()
    for _ in range(2):
        store(run, made)
    with pytest.raises(InputError, match="is missing"):
        looks[0].stored.load_checkpoint(looks[0].best.id)
    monkeypatch.setattr(exporting, "History", lambda path: looks.pop() if looks else History(path))
    export(run, tmp_path)
    assert weights(tmp_path) == {"x": made.driver.state.best.value}


def test_a_run_with_no_finite_value_still_gives_its_results(tmp_path):
    exported = export(finished_run(tmp_path / "run", workload=Diverging()), tmp_path)
    assert exported.files == [tmp_path / "results.csv"]
    assert 'no trial has a finite "score"' in exported.missing
    assert len(rows(tmp_path)) == 48


def test_a_run_that_has_only_begun_says_when_to_try_again(tmp_path):
    made = simulation()
    while made.backend.archive.document is None:
        made.driver.turn()
    with pytest.raises(InputError, match="no result yet; one is taken every 1 s"):
        export(store(tmp_path / "run", made), tmp_path / "out")
    assert not (tmp_path / "out").exists()
