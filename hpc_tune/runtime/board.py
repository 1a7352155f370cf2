"""What a worker and its node's agent share, so that a busy or hung worker need not answer."""

import mmap
import os
import struct
import time
from dataclasses import dataclass
from pathlib import Path

_PROGRESS = struct.Struct("qqqdd")
_TRIM = struct.Struct("q")
MOST_OUTPUT = 2**20  # bytes sent at once; of more than that, the end is kept


@dataclass(frozen=True)
class Sighting:
    pid: int
    slice: int  # 0 when idle
    steps: int
    step_seconds: float  # the latest step's
    waited: float  # since then
    output: tuple[int, bytes]  # where it starts in the slice's output, and the text


class Board:
    def __init__(self, folder: Path, index: int) -> None:
        self.output = folder / f"output-{index}"
        descriptor = os.open(folder / f"board-{index}", os.O_RDWR | os.O_CREAT, 0o600)
        os.posix_fallocate(descriptor, 0, _PROGRESS.size + 2 * _TRIM.size)
        self._memory = mmap.mmap(descriptor, 0)
        os.close(descriptor)

    def post(self, order: int, steps: int = 0, step_seconds: float = 0.0) -> bool:
        """Say how far the slice is. False if it has been told to end."""
        now = time.monotonic()
        _PROGRESS.pack_into(self._memory, 0, os.getpid(), order, steps, step_seconds, now)
        return bool(_TRIM.unpack_from(self._memory, _PROGRESS.size)[0] != order)

    def trim(self, order: int) -> None:
        _TRIM.pack_into(self._memory, _PROGRESS.size, order)

    def abort(self, order: int) -> None:
        _TRIM.pack_into(self._memory, _PROGRESS.size + _TRIM.size, order)

    def is_aborted(self, order: int) -> bool:
        return bool(_TRIM.unpack_from(self._memory, _PROGRESS.size + _TRIM.size)[0] == order)

    def look(self, seen: dict[int, int]) -> Sighting:
        """`seen` has how much of each slice's output is already known."""
        pid, order, steps, step_seconds, posted = _PROGRESS.unpack_from(self._memory)
        output = self.read_output(seen.get(order, 0)) if order else (0, b"")
        if _PROGRESS.unpack_from(self._memory)[1] != order:  # it may be the next slice's
            output = 0, b""
        return Sighting(pid, order, steps, step_seconds, time.monotonic() - posted, output)

    def read_output(self, start: int = 0) -> tuple[int, bytes]:
        try:
            with self.output.open("rb") as file:
                start = max(start, os.fstat(file.fileno()).st_size - MOST_OUTPUT)
                file.seek(start)
                return start, file.read()
        except OSError:
            return 0, b""
