"""The files that `init` writes."""

import contextlib
import json
import shlex
import sys
from importlib import resources
from pathlib import Path

from hpc_tune.cluster import slurm
from hpc_tune.core.errors import InputError


def write_example(folder: Path) -> list[str]:
    templates = resources.files("hpc_tune") / "templates"
    files = {name: (templates / name).read_text() for name in ("experiment.yaml", "train.py")}
    with contextlib.suppress(slurm.SlurmError):
        files["profile.yaml"] = _profile()
        script = (templates / "launch.sbatch").read_text()
        own = f"default_python={shlex.quote(sys.executable)}"
        files["launch.sbatch"] = script.replace("default_python=python", own)
    if there := [name for name in files if (folder / name).exists()]:
        raise InputError(f"{folder / there[0]}: already exists; give `init` a new folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    return list(files)


def _profile() -> str:
    partitions = list(slurm.partitions().values())
    chosen = next((p for p in partitions if p.default), partitions[0])
    others = ", ".join(p.name for p in partitions)
    return (
        f"# Where to run. This cluster's partitions: {others}\n"
        f"workers:\n  - {{partition: {json.dumps(chosen.name)}, nodes: 1}}\n"
    )
