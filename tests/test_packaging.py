import shutil
import subprocess
import sys

from tests.minicluster import REPO
from tests.support import hpc_tune


def test_a_wheel_holds_every_file_and_its_example_is_valid_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(REPO / "hpc_tune", source / "hpc_tune", ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPO / name, source)
    files = [p.relative_to(source) for p in (source / "hpc_tune").rglob("*") if p.is_file()]
    install = "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, source
    subprocess.run([sys.executable, "-m", *install], check=True)
    assert [file for file in files if not (site / file).exists()] == []

    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    hpc_tune("init", "first", **options)
    assert "valid" in hpc_tune("launch", "first/experiment.yaml", "--dry-run", **options).stdout
