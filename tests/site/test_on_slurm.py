import csv
import json
import subprocess
import sys
import time

import pytest
import torch

from hpc_tune.config import load_profile
from tests.minicluster import SCRIPT
from tests.support import until, write_yaml

SICK = "h1:service:1:max a1:sick:1:max b1:deaf:1:max c1:busy:1:max d1:down:1:max e1:unset:1:max"


def test_a_new_user_gets_from_init_to_exported_weights(cluster, shared):
    def say(line):
        return cluster.hpc_tune(*line.split(), cwd=shared).stdout

    say("init demo")
    profile = load_profile(shared / "demo/profile.yaml")
    assert profile.head.partition == "service"
    assert {g.partition: g.nodes for g in profile.workers} == {"fast": 1, "mid": 2, "spot": 2}

    checked = say("doctor --profile demo/profile.yaml")
    assert checked.count("reaches the head at 198.18.0.2") == 3
    assert not cluster.jobs()
    assert [path.name for path in shared.iterdir()] == ["demo"]

    say("launch demo/experiment.yaml --profile demo/profile.yaml --run-dir run")
    assert "finished" in say("status run --watch")
    say("report run")
    say("export run --out out")
    best = json.loads(say("status run --json"))["best"]
    assert f'<dd id="best">{best["value"]:.5g}<' in (shared / "run/report.html").read_text()
    assert json.loads((shared / "out/schedule.json").read_text())["value"] == best["value"] > 0.9
    assert "0.weight" in torch.load(shared / "out/weights.pt", weights_only=True)["model"]
    with (shared / "out/results.csv").open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 8 * 30
    assert len(list((shared / "run/tensorboard").iterdir())) == 8
    assert "spans mid[1-2] with --mpi=" in checked and "all is well" in checked, checked


@pytest.mark.parametrize("cluster", [SICK], indirect=True)
def test_doctor_names_each_fault_with_its_remedy_and_leaves_no_job(cluster, shared):
    cluster.run("sbatch", "-p", "busy", "-J", "other", "-o", "/dev/null", "--wrap", "sleep 300")
    cluster.run("scontrol", "update", "PartitionName=down", "State=DOWN")
    cluster("on", "a1", "mount", "-o", "remount,size=8m", "/dev/shm")
    cluster("on", "b1", "ip", "route", "add", "prohibit", "198.18.0.2")
    (shared / "broken").mkdir()
    (shared / "broken/torch.py").write_text("raise ImportError('no libcudart')")
    (shared / "broken/mpi4py.py").write_text("raise ImportError('no libmpi')")
    broken = [f"export PYTHONPATH={shared}/broken"]
    workers = [
        {"partition": "sick", "setup": broken},
        {"partition": "deaf", "setup": broken},
        {"partition": "busy"},
        {"partition": "down"},
        {"partition": "unset", "setup": ["module load cuda || exit"]},
        {"partition": "sick", "gpus": 1},
    ]
    head = {"partition": "service", "setup": broken}
    profile = write_yaml(shared / "profile.yaml", {"head": head, "workers": workers})
    options = "--profile", profile, "--wait", 8, "--run-dir", "/tmp", "--json"
    done = cluster.hpc_tune("doctor", *options, check=False, cwd=shared)
    assert done.returncode == 1, done.stderr
    sections = [{f["check"]: f for f in s["findings"]} for s in json.loads(done.stdout)["sections"]]
    head, sick, deaf, busy, down, unset, greedy = sections
    expected = [
        (head["shared folder"], "h1: /tmp is not the folder that the login node sees", "--run-dir"),
        (sick["imports"], "import torch: ImportError: no libcudart", "install"),
        (sick["/dev/shm"], "8 MiB free", "checkpoint.cache"),
        (deaf["network"], "b1: the head at 198.18.0.2", "`interface`"),
        (busy["job"], "still pending", "--wait"),
        (down.get("job") or down["request"], "artition", "profile"),
        (unset["start"], "module: command not found", "`setup`"),
        (greedy["request"], "Slurm says: ", "gpus"),
    ]
    for finding, text, remedy in expected:
        assert finding["status"] == "failed", finding
        assert text in finding["text"] and remedy in finding["remedy"], finding
    assert (sick["network"]["status"], sick["MPI"]["status"]) == ("ok", "note")
    assert cluster.jobs("%j") == ["other"]


@pytest.mark.parametrize("cluster", ["h1:service:1:max c1:busy:1:max"], indirect=True)
def test_a_doctor_that_is_interrupted_takes_its_jobs_with_it(cluster, shared):
    cluster.run("sbatch", "-p", "busy", "-J", "other", "-o", "/dev/null", "--wrap", "sleep 300")
    document = {"head": {"partition": "service"}, "workers": [{"partition": "busy"}]}
    profile = write_yaml(shared / "profile.yaml", document)
    doctor = f"echo $$; exec {sys.executable} -m hpc_tune doctor --profile {profile} --wait 200"
    command = [SCRIPT, "run", "sh", "-c", doctor]
    with subprocess.Popen(command, cwd=shared, stdout=subprocess.PIPE, text=True) as process:
        pid = process.stdout.readline().strip()
        until(lambda: sorted(cluster.jobs("%t")) == ["PD", "R", "R"], 30)
        began = time.monotonic()
        cluster.run("sh", "-c", f"kill {pid}")
        assert process.wait(60) == 1
    assert time.monotonic() - began < 30
    assert cluster.jobs("%j") == ["other"]
    assert [path.name for path in shared.iterdir()] == ["profile.yaml"]
