"""Trains one model from scratch along the best checkpoint's lineage, here and without Ray."""

import contextlib
import itertools
import math
import os
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hpc_tune.cluster.ray_node import THREAD_VARIABLES
from hpc_tune.cluster.scratch import Scratch, short_temp
from hpc_tune.core import context
from hpc_tune.core.errors import InputError, RunError
from hpc_tune.core.events import Record
from hpc_tune.core.model import Segment
from hpc_tune.results.history import History
from hpc_tune.results.weights import MODEL_FILES, Output
from hpc_tune.runtime.hosting import Host, Order
from hpc_tune.runtime.loading import as_trainable, import_trainable
from hpc_tune.storage.cache import Cache


@dataclass(frozen=True)
class Step:
    """One step of the lineage, as the run took it."""

    segment: Segment
    value: float
    threads: int
    device: str
    fused: bool


@dataclass(frozen=True)
class Replayed:
    reproduced: bool
    value: float
    expected: float
    steps: int
    first_difference: int | None  # the step, from 1
    device: str
    threads: list[int]
    causes: list[str]  # what may explain a difference
    files: list[str]


def replay(
    history: History, out: Path | None, heard: Callable[[Segment, int, int, float], None]
) -> Replayed:
    """`heard` gets each stretch's segment, first and last step, and value.

    As in a worker, the process moves to the experiment's folder and imports the trainable.
    """
    history.require_best()
    output = Output(out, MODEL_FILES) if out else None
    if output:
        output.prepare()
    steps = _steps(history)
    import torch

    wants_gpu = any(step.device != "cpu" for step in steps)
    device = "cuda:0" if wants_gpu and torch.cuda.is_available() else "cpu"
    scratch = Scratch(short_temp())
    try:
        cache = Cache([scratch.path], budget=2**62)
        values, last = _train(history, steps, cache, device, heard)
        if output and cache.has(last):
            with output.writing():
                output.add_model(cache.load(last))
    finally:
        scratch.remove()
    pairs = enumerate(zip(values, steps, strict=False), 1)
    differs = next((n for n, (value, step) in pairs if not _same(value, step.value)), None)
    reproduced = len(values) == len(steps) and values[-1] == steps[-1].value
    threads = sorted({step.threads for step in steps})
    causes = [] if reproduced else _causes(steps, device, len(values))
    files = [str(output.folder / name) for name in output.written] if output else []
    value, expected = values[-1], steps[-1].value
    return Replayed(
        reproduced, value, expected, len(values), differs, device, threads, causes, files
    )


def _steps(history: History) -> list[Step]:
    joined: dict[str, Record] = {}
    ran_on = {}  # a worker's name may come back, after a resume, on other hardware
    for r in history.records:
        if r["kind"] == "joined":
            joined[r["worker"]] = r
        elif r["kind"] == "slice":
            ran_on[id(r)] = joined[r["worker"]]
    return [
        Step(
            history.segments[r["segment"]],
            metrics[history.experiment.metric],
            ran_on[id(r)]["threads"],
            ran_on[id(r)]["device"],
            "round" in r or "crew" in r,
        )
        for r, step, metrics in sorted(history.results(), key=lambda result: result[1])
        if history.on_lineage(r["segment"], step)
    ]


def _train(
    history: History,
    steps: list[Step],
    cache: Cache,
    device: str,
    heard: Callable[[Segment, int, int, float], None],
) -> tuple[list[float], str]:
    """The metric after each step, and the last checkpoint's name."""
    values: list[float] = []
    last = ""
    with _hosted(history, cache, device, steps[0].threads) as host:
        for (segment, threads), part in itertools.groupby(steps, lambda s: (s.segment, s.threads)):
            _use_threads(threads)
            first, end = len(values) + 1, len(values) + len(list(part))
            while (start := len(values)) < end:  # a host stops early at `stop.value`
                name, config = f"replay-{start}", segment.config
                order = Order(start, segment.trial, config, start, end - start, name, last or None)
                result = host.run(order, lambda *_: True, time.perf_counter())
                values += [metrics[history.experiment.metric] for metrics in result.metrics]
                if last:
                    cache.drop(last)
                last = name
                if result.finished:
                    heard(segment, first, len(values), values[-1])
                    return values, last
            heard(segment, first, end, values[-1])
    return values, last


@contextlib.contextmanager
def _hosted(history: History, cache: Cache, device: str, threads: int) -> Iterator[Host]:
    experiment, source = history.experiment, history.run.source
    folder = Path(history.stored.session["folder"])
    if not source.is_dir():
        raise InputError(f"{source}: is missing; copy the experiment's Python files there")
    _use_threads(threads)
    context.current = context.Context(device=device)
    try:
        found = import_trainable(experiment.trainable, folder, source)
        host = Host(as_trainable(found, experiment.trainable), experiment, cache, device)
        try:
            yield host
        finally:
            host.close(quietly=True)
    except InputError:
        raise
    except Exception as error:
        remedy = f"it needs the run's libraries, and the data in {folder}"
        raise RunError(f"{traceback.format_exc()}\nthe trainable failed; {remedy}") from error


def _use_threads(threads: int) -> None:
    import threadpoolctl
    import torch

    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    threadpoolctl.threadpool_limits(threads)
    torch.set_num_threads(threads)


def _same(one: float, other: float) -> bool:
    return one == other or (math.isnan(one) and math.isnan(other))


def _causes(steps: list[Step], device: str, taken: int) -> list[str]:
    causes = []
    if fused := sum(step.fused for step in steps):
        causes.append(f"the run took {fused} of these steps on several workers, and this on one")
    if taken < len(steps):
        causes.append(f"the trainable said that it was done after {taken} of {len(steps)} steps")
    if others := {step.device for step in steps} - {device}:
        causes.append(f"the run trained on {', '.join(sorted(others))}, and this on {device}")
    return [
        *causes,
        "the libraries, the processor or the data differ from the run's",
        "the trainable draws from a generator of its own, or keeps something outside its state",
    ]
