"""`hpc_tune.run`, and the Result that it returns."""

from hpc_tune.api.result import Result
from hpc_tune.api.running import run

__all__ = ["Result", "run"]
