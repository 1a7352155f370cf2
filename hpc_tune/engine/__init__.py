"""The one event loop, which runs on Ray and in the simulator alike."""

from hpc_tune.engine.driver import Driver, Outcome

__all__ = ["Driver", "Outcome"]
