"""The search space: one domain for each hyperparameter, addressed by its path in the config."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

Config = dict[str, Any]
Key = tuple[str, ...]


@dataclass(frozen=True)
class Constant:
    value: Any
    mutate: bool = False

    def sample(self, rng: Random) -> Any:
        return copy.deepcopy(self.value)


@dataclass(frozen=True)
class Choice:
    values: tuple[Any, ...]
    grid: bool = False
    mutate: bool = True

    def sample(self, rng: Random) -> Any:
        return copy.deepcopy(rng.choice(self.values))


@dataclass(frozen=True)
class Range:
    """Both bounds are included."""

    low: float
    high: float
    log: bool = False
    integer: bool = False
    mutate: bool = True

    def sample(self, rng: Random) -> float:
        high = self.high + 1 if self.integer else self.high
        if self.log:
            value = math.exp(rng.uniform(math.log(self.low), math.log(high)))
        else:
            value = rng.uniform(self.low, high)
        return self.clip(math.floor(value) if self.integer else value)

    def clip(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        return round(value) if self.integer else float(value)


@dataclass(frozen=True)
class Drawn:
    """Its values come from code that was given to `hpc_tune.run`, which fills them in."""

    mutate: bool = True

    def sample(self, rng: Random) -> None:
        return None


Domain = Constant | Choice | Range | Drawn
Space = Mapping[Key, Domain]


def nest(values: Mapping[Key, Any]) -> Config:
    config: Config = {}
    for key, value in values.items():
        assign(config, key, value)
    return config


def assign(config: Config, key: Key, value: Any) -> None:
    for part in key[:-1]:
        config = config.setdefault(part, {})
    config[key[-1]] = value


def lookup(config: Config, key: Key) -> Any:
    value: Any = config
    for part in key:
        value = value[part]
    return value
