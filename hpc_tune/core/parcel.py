"""Python objects from the process that called `hpc_tune.run`, on their way to the head and workers.

Opening a parcel runs code, so only what trains or resumes a run may do it.
"""

import base64
import pickle
import sys
from typing import Any

PYTHON = "<python>"  # as a trainable's module: it is in the run's copy of the source, in this file
TRAINABLE_FILE = "trainable.pickle"


def wrap(pickled: bytes) -> bytes:
    """With the folders from which what it names was imported."""
    return pickle.dumps(([path for path in sys.path if path], pickled))


def unwrap(parcel: bytes) -> Any:
    paths, pickled = pickle.loads(parcel)
    sys.path += [path for path in paths if path not in sys.path]
    return pickle.loads(pickled)


def to_text(parcel: bytes) -> str:
    return base64.b64encode(parcel).decode()


def from_text(text: str) -> Any:
    return unwrap(base64.b64decode(text))
