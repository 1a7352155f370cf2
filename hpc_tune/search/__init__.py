"""What to train: the search methods."""

from hpc_tune.config import Experiment
from hpc_tune.search.base import Search
from hpc_tune.search.pbt import PBT


def make_search(experiment: Experiment) -> Search:
    settings = experiment.search
    common = experiment.domains, experiment.rules, experiment.seed
    if settings.method == "pbt":
        return PBT(
            *common,
            quantile_fraction=settings.quantile_fraction,
            resample_probability=settings.resample_probability,
            perturbation_factors=settings.perturbation_factors,
        )
    return Search(*common)
