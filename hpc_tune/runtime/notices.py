"""The notice board on which an exact crew meets, kept by its first member's agent."""

from typing import Any

import ray
from ray.exceptions import RayError

from hpc_tune.core.model import Role
from hpc_tune.runtime.hosting import GroupError


class AgentNotices:
    def __init__(self, role: Role, timeout: float) -> None:
        self._node, self._group, self._timeout = role.crew[0].node, role.group, timeout
        self._agent: Any = None

    def put(self, key: str, value: bytes) -> None:
        self._ask(key, value)

    def get(self, key: str) -> bytes | None:
        return self._ask(key, None)

    def _ask(self, key: str, value: bytes | None) -> bytes | None:
        try:
            self._agent = self._agent or ray.get_actor(self._node)
            asked = self._agent.notice.remote(self._group, key, value)
            answer: bytes | None = ray.get(asked, timeout=self._timeout)
        except (RayError, ValueError):
            raise GroupError from None
        return answer
