"""A node's private folders, and the sweeping of those that killed runs left behind."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import zlib
from pathlib import Path
from typing import BinaryIO

SHM = Path("/dev/shm")
_LONGEST_BASE = 12  # Ray adds up to 70 characters to a folder for a socket, whose limit is 107


def _prefix() -> str:
    """Per host, as a lock means nothing across hosts where the folder is on a shared disk."""
    return f"hpctune{zlib.crc32(socket.gethostname().encode()) & 0xFFFF:04x}-"


def short_temp() -> Path:
    choices = tempfile.gettempdir(), "/tmp", "/var/tmp", str(SHM)
    return next(Path(c) for c in choices if len(c) <= _LONGEST_BASE and os.access(c, os.W_OK))


class Scratch:
    """A folder that only this user can enter, and that stays locked while its process lives."""

    def __init__(self, base: Path) -> None:
        base.mkdir(parents=True, exist_ok=True)
        sweep(base)
        self.path = Path(tempfile.mkdtemp(prefix=_prefix(), dir=base))
        self._lock: BinaryIO | None = None
        self.tend()

    def tend(self) -> None:
        """Make it again if it has been wiped."""
        with contextlib.suppress(OSError):
            if not (self.path / "lock").exists():
                self.path.mkdir(mode=0o700, exist_ok=True)
                descriptor = os.open(self.path / ".lock", os.O_WRONLY | os.O_CREAT, 0o600)
                self._lock = os.fdopen(descriptor, "wb")
                fcntl.flock(self._lock, fcntl.LOCK_EX)
                (self.path / ".lock").rename(self.path / "lock")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def sweep(base: Path) -> None:
    for folder in base.glob(f"{_prefix()}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_uid == os.getuid():
                with (folder / "lock").open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
