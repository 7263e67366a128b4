"""Sites that join several layers, or a layer and its activation."""

from gemmsmith.torch.sites import Site
from gemmsmith.tuner.workload.layers import Module


def fusions_of(model: Module, sites: list[Site]) -> list[Site]:
    return []


def unfuse(model: Module) -> None:
    pass
