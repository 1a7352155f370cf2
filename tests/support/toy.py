"""A deterministic trainable whose value depends on every seed, config and step of its lineage.

Faults are switched on by constants in the config. Each step is logged to steps.log.
"""

import ctypes
import os
import random
import socket
import time
from pathlib import Path

import numpy as np

import hpc_tune


def _pace():
    """Seconds for a step: from a file named pace, which a test may change, or from TOY_PACE."""
    try:
        return float(Path("pace").read_text())
    except (OSError, ValueError):
        return float(os.environ.get("TOY_PACE", 0))


class Toy:
    def __init__(self, config):
        self.x = random.random()
        self.ballast = np.zeros(20_000)  # too large to travel inside a Ray message

    def configure(self, config):
        self.config = config

    def step(self):
        here, host = hpc_tune.context(), socket.gethostname()
        self._misbehave(here, host)
        with Path("steps.log").open("a") as log:
            log.write(f"{host} {here.trial} {here.step} {time.time()}\n")
        time.sleep(_pace())
        self.x += self.config["lr"] * (2 - self.x) * random.random() - 0.01 * np.random.rand()
        self.ballast[-1] += self.x
        print(f"toy at step {here.step}")
        return {"score": self.x + self.ballast[-1] / 1000}

    def state_dict(self):
        return {"x": self.x, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.x, self.ballast = state["x"], state["ballast"]

    def _misbehave(self, here, host):
        """A file named fault-KIND-TRIAL-STEP strikes once; one named fault-HOST, always."""
        if Path(f"fault-{host}").exists():
            raise OSError(f"{host} is broken")
        for fault in Path().glob(f"fault-*-{here.trial}-{here.step}"):
            fault.unlink()
            kind = fault.name.split("-")[1]
            if kind == "segfault":
                ctypes.string_at(0)
            elif kind == "oom":
                os.kill(os.getpid(), 9)
            elif kind == "hang":
                time.sleep(3600)
            raise RuntimeError("a passing fault")
