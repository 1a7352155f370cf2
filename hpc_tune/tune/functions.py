"""Hosts a function that calls tune.report, in a thread that runs only while a step is asked for."""

import copy
import inspect
import numbers
import queue
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ray import tune

from hpc_tune.core.errors import InputError
from hpc_tune.tune import private
from hpc_tune.tune.checkpoints import Files, read_folder, write_files
from hpc_tune.tune.guest import Guest, Metrics, Stay, flatten_metrics

EXIT_SECONDS = 30.0  # for a dismissed function's `finally` blocks


class _Runner(threading.Thread):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(daemon=True, name="trainable")
        self._work = work
        self._news: queue.SimpleQueue[Metrics | BaseException | None] = queue.SimpleQueue()
        self._turn = threading.Semaphore(0)
        self.dismissed = self.ended = False

    def run(self) -> None:
        try:
            self._work()
            self._news.put(None)
        except BaseException as error:
            self._news.put(None if isinstance(error, SystemExit) and not error.code else error)

    def hand_over(self, metrics: Metrics) -> None:
        self._news.put(metrics)
        self._turn.acquire()
        if self.dismissed:
            sys.exit(0)

    def advance(self) -> Metrics | None:
        if self.ended:
            return None
        if self.ident is None:
            self.start()
        else:
            self._turn.release()
        news = self._news.get()
        self.ended = not isinstance(news, dict)
        if isinstance(news, BaseException):
            raise news
        return news

    def dismiss(self) -> None:
        self.dismissed = True
        self._turn.release()
        if self.ident is not None:
            self.join(EXIT_SECONDS)


class FunctionGuest(Guest):
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__(name)
        self._function = function
        self._runner: _Runner | None = None
        self._has_moved = False

    def begin(self, stay: Stay, state: dict[str, Any] | None) -> None:
        self.close()
        inner: dict[str, Any] = state["tune"] if state else {"files": None, "step": 0}
        self._stay = stay
        self._files: Files | None = inner["files"]
        self._saved_at: int = inner["step"]
        self._step = self._saved_at
        self._asked = self._reported = False
        self._given: Any = None
        self._runner = _Runner(self._call)
        private.open_session(stay, self._report, self._checkpoint, lambda: self._trial_folder(stay))

    def step(self) -> Metrics | None:
        assert self._runner
        # A finished trial that was given more steps may have ended past its last checkpoint.
        while (metrics := self._runner.advance()) is not None and self._step <= self._stay.start:
            pass
        self._has_moved = self._has_moved or self.obstacle is None
        return metrics

    @property
    def obstacle(self) -> str | None:
        if self._files is None or self._saved_at != self._step:
            return f"{self.name} gave tune.report() no checkpoint"
        return None if self._asked else f"{self.name} does not call tune.get_checkpoint()"

    @property
    def has_moved_before(self) -> bool:
        return self._has_moved

    def save(self) -> dict[str, Any] | None:
        if self._files is None:
            return None
        inner = {"files": self._files, "dict": None, "pickle": None, "step": self._saved_at}
        return {"tune": inner}

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.dismiss()
            private.close_session()
        super().close()

    def _call(self) -> None:
        returned = self._function(copy.deepcopy(self._stay.config))
        for output in returned if inspect.isgenerator(returned) else [returned]:
            if isinstance(output, numbers.Number):
                output = {self._stay.metric: output}
            if output is not None and not isinstance(output, Mapping):
                kind = type(output).__name__
                raise InputError(f"{self.name} returned a {kind}; return metrics, or nothing")
            if output:
                self._report(output, None)

    def _report(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        if getattr(threading.current_thread(), "dismissed", False) or self._runner is None:
            sys.exit(0)  # it caught the first one, and must not report for the next trial
        if not isinstance(metrics, Mapping):
            raise InputError(f"tune.report() takes a dict of metrics, not {metrics!r}")
        if not self._reported and not self._asked:
            self._step = 0  # it has begun from nothing
        self._reported = True
        self._step += 1
        if checkpoint is not None:
            with checkpoint.as_directory() as folder:  # read now: it is often a temporary one
                self._files, self._saved_at = read_folder(Path(folder)), self._step
            self._given = None
        self._runner.hand_over(flatten_metrics(metrics))

    def _checkpoint(self) -> Any:
        restoring = not self._asked and not self._reported
        self._asked = self._asked or restoring
        if self._files is not None and self._given is None:
            folder = self._fresh_folder(self._stay, "loaded")
            write_files(self._files, folder)
            self._given = tune.Checkpoint.from_directory(folder)
            if restoring:
                self._stay.reseed()  # building the model drew numbers that an unmoved trial did not
        return self._given
