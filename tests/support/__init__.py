"""Projects to run, and ways to run and watch them."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.minicluster import REPO

HPC_TUNE = [sys.executable, "-m", "hpc_tune"]
TOY = {
    "trainable": "toy.py:Toy",
    "metric": "score",
    "mode": "max",
    "trials": 4,
    "steps": 12,
    "space": {"lr": {"loguniform": [0.001, 0.3]}},
    "search": {"method": "pbt", "interval": 4},
    "staleness": 0,
    "checkpoint": {"persist_every": "1s"},
}


def write_yaml(path, document):
    path.write_text(yaml.safe_dump(document), encoding="utf-8")
    return path


def toy_project(folder, **changes):
    """Gives the experiment file."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(REPO / "tests/support/toy.py", folder)
    return write_yaml(folder / "experiment.yaml", TOY | changes)


def hpc_tune(*args, expect=0, env=None, **options):
    done = subprocess.run(
        [*HPC_TUNE, *map(str, args)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=300,
        **options,
    )
    assert done.returncode == expect, f"{done.stdout}\n{done.stderr}"
    return done


def posted(run):
    """The status as the head last wrote it; {} before that."""
    try:
        return json.loads((Path(run) / "status.json").read_text())
    except (OSError, ValueError):
        return {}


def result(status):
    """What must be the same, whatever the placement, faults and restarts."""
    rows = [*status["trials"], status["best"]]
    return [(row["id"], row["step"], row["value"], row["config"]) for row in rows]


def until(condition, seconds=120, what="it"):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"{what} did not happen in {seconds} s"
        time.sleep(0.1)
    return found
