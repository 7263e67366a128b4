"""Runs the backend of torch.compile on the CPU. Races have set results, and functions are computed and not tuned."""

import logging
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from computing_gpu import ComputingGpu, kernel_for
from functorch.compile import make_boxed_func

from gemmsmith import Function
from gemmsmith.torch import tuning_client
from gemmsmith.torch.backend import race
from gemmsmith.torch.backend.compiler import compile_graph
from gemmsmith.torch.backend.nodes import kind
from gemmsmith.tuner.manifest.kernel import Entry
from gemmsmith.tuner.runtime import inductor_internals


def function_of(spec, kernel_for=kernel_for):
    entries = [Entry(kernel_for(w), w.max_m if w is spec.workloads[-1] else w.m) for w in spec.workloads]
    return Function(spec.name, entries)


@dataclass
class Backend:
    """It patches the real one. Unless `inductor` is set, a rewritten graph runs as it is."""

    gpu: object
    inductor: bool = False
    kernel_for: object = kernel_for
    speedup: object = lambda w, subgraphs: 1.5
    graphs: list = field(default_factory=list)
    tuned: list = field(default_factory=list)  # the specs that each call of the store asked for
    bundles: list = field(default_factory=list)  # those that were also written
    raced: list = field(default_factory=list)

    def install(self, monkeypatch, folder):
        monkeypatch.setattr(
            logging.getLogger("torch.__trace"), "handlers", []
        )  # pytest's would have each graph printed
        monkeypatch.setenv("GEMMSMITH_DATA_DIR", str(folder))
        monkeypatch.setattr(tuning_client, "obtain", self._obtain)
        monkeypatch.setattr(race, "speedup", self._race)
        monkeypatch.setattr(
            inductor_internals, "compile_fx_inner", partial(self._compile, inductor_internals.compile_fx_inner)
        )
        return self

    def compile(self, function, **arguments):
        return torch.compile(function, backend=compile_graph, **{"fullgraph": True} | arguments)

    def launches(self, function, *inputs):
        """Its result, and the workloads of the kernels that it ran once it was compiled."""
        function(*inputs)
        self.gpu.launches.clear()
        return function(*inputs), list(self.gpu.launches)

    @property
    def kinds(self):
        """Of the last graph's operators."""
        return [kind(node) for node in self.graphs[-1].nodes]

    def _obtain(self, specs, devices=(), out=None, **options):
        self.tuned.append(specs)
        self.bundles += [specs] * bool(out)
        return tuning_client.Obtained({spec.name: function_of(spec, self.kernel_for) for spec in specs}, {})

    def _race(self, subgraphs, inputs):
        self.raced.append(subgraphs)
        if self.inductor:
            stock, ours = (side(*inputs) for side in race.compiled(subgraphs, inputs))
        else:
            stock, ours = (torch.fx.GraphModule({}, graph)(*inputs) for graph in (subgraphs.stock, subgraphs.ours))
        assert [(side.shape, side.dtype) for side in ours] == [(side.shape, side.dtype) for side in stock]
        return self.speedup(self.gpu.launches[-1], subgraphs)

    def _compile(self, inductor, module, inputs, **options):
        self.graphs.append(module.graph)
        return inductor(module, inputs, **options) if self.inductor else make_boxed_func(module.forward)


@pytest.fixture
def backend(mock, tmp_path, monkeypatch):
    torch.compiler.reset()
    with ComputingGpu(mock, tmp_path).in_pytorch() as gpu, torch.no_grad():
        yield Backend(gpu).install(monkeypatch, tmp_path)
