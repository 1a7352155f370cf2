import subprocess
import sys

from hpc_tune.cluster.scratch import Scratch, short_temp


def test_only_the_folders_of_dead_runs_are_swept(tmp_path):
    alive = Scratch(tmp_path)
    (tmp_path / "someone-elses").mkdir()
    script = (
        "import sys, pathlib, hpc_tune.cluster.scratch as s; s.Scratch(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert len(list(tmp_path.iterdir())) == 3
    later = Scratch(tmp_path)
    assert set(tmp_path.iterdir()) == {alive.path, later.path, tmp_path / "someone-elses"}


def test_a_long_tmpdir_is_passed_over_because_sockets_would_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert str(short_temp()) == "/tmp"
