"""All that the head writes to the shared folder but the archive, from a thread of its own.

A slow file system then delays the news, and never the training.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from hpc_tune.storage.claim import BEAT_SECONDS, Claim
from hpc_tune.storage.folder import RunFolder, write_json

Status = dict[str, Any]
_MOST_WAITING = 10_000  # pieces of output, while the file system is away


class Bulletin(logging.Handler):
    def __init__(self, run: RunFolder, claim: Claim, show: Callable[[Status], None]) -> None:
        super().__init__(logging.INFO)
        self.status: Status = {}
        self.stop_requested = False
        self.superseded = False
        self._run, self._claim, self._show = run, claim, show
        self._messages: deque[dict[str, Any]] = deque(maxlen=100)
        self._chores: deque[Callable[[], object]] = deque(maxlen=_MOST_WAITING)
        self._woken = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def open(self, status: Status) -> None:
        self.status = status
        logger = logging.getLogger("hpc_tune")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(self)
        self._thread.start()

    def finish(self, patience: float) -> None:
        """Write the last status, trying for that long."""
        logging.getLogger("hpc_tune").removeHandler(self)
        self._closing = True
        self._woken.set()
        self._thread.join(patience)

    def hurry(self) -> None:
        self._woken.set()

    def later(self, chore: Callable[[], object]) -> None:
        """It is tried again for as long as it raises OSError."""
        self._chores.append(chore)

    def trial_output(self, trial: int, text: bytes) -> None:
        self._append(f"trials/{trial}.log", text)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        level = record.levelname.lower()
        self._messages.append({"time": record.created, "level": level, "text": text})
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.created))
        self._append("head.log", f"{stamp} {text}\n".encode(errors="replace"))

    def _append(self, name: str, text: bytes) -> None:
        def write() -> None:
            path = self._run.logs / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(text)

        self.later(write)

    def _loop(self) -> None:
        while True:
            last = self._closing
            if self._publish() and last:
                return
            self._woken.wait(BEAT_SECONDS)
            self._woken.clear()

    def _publish(self) -> bool:
        with self.lock or contextlib.nullcontext():
            status = self.status | {"messages": list(self._messages), "updated": time.time()}
        self.superseded = self._claim.superseded()
        with contextlib.suppress(OSError):
            self._show(status)
        with contextlib.suppress(OSError):
            self._claim.staging.stat()  # not while the folder is away, or another head's
            self.stop_requested = self._run.stop_request.exists()
            for _ in range(len(self._chores)):
                self._chores[0]()
                self._chores.popleft()
        try:
            # The status first: whoever sees that the head has ended must find out how.
            write_json(self._run.status, status, self._claim.staging)
            self._claim.beat()
        except OSError:
            self._claim.touch()
            return self.superseded
        return True
