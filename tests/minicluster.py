"""Drives slurm/minicluster from tests and benchmarks."""

import os
import subprocess
import sys
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
SCRIPT = REPO / "slurm" / "minicluster"


class Minicluster:
    def __call__(self, *args, check=True, env=None, timeout=380, **options):
        """Run one of the script's commands, such as ("crash", "mid1")."""
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            [SCRIPT, *map(str, args)],
            env={**os.environ, "PATH": path, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        assert not check or done.returncode == 0, f"{args}\n{done.stdout}\n{done.stderr}"
        return done

    def up(self, nodes=None, throttled=False):
        self.down()
        keep = f"{REPO} {sys.prefix}"
        self("up", env={"MINICLUSTER_KEEP": keep, "MINICLUSTER_NODES": nodes or ""})
        self("speeds", "on" if throttled else "off")

    def down(self):
        self("down")

    def run(self, *args, **options):
        """Run a command on the login node."""
        return self("run", *args, **options)

    def hpc_tune(self, *args, **options):
        return self.run(sys.executable, "-m", "hpc_tune", *args, **options)

    def jobs(self, form="%i"):
        return self.run("squeue", "-h", "-o", form).stdout.splitlines()
