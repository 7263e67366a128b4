"""The part of vllm_models.py that runs in each engine core: random weights, and a view of its logits and kernels."""

import json
import time
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch.profiler import ProfilerActivity, profile
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

import gemmsmith.vllm

SPREAD = 0.02  # of weights

gemmsmith.vllm.register()  # as its entry point does, where the package is installed


def randomise(name, parameter):
    """vLLM's own dummy weights are tiny, so they draw little power and route oddly."""
    torch.manual_seed(zlib.crc32(name.encode()))
    if name.endswith("qweight"):
        nibbles = (torch.randn(*parameter.shape, 8, device=parameter.device) * 2.5 + 8).round().clamp(0, 15).long()
        parameter.copy_((nibbles << torch.arange(0, 32, 4, device=parameter.device)).sum(-1))
    elif name.endswith(("scales", "weight_scale_inv")):
        parameter.uniform_(0.8, 1.2).mul_(SPREAD / (2.5 if name.endswith("scales") else 100))
    elif parameter.dtype == torch.float8_e4m3fn:
        parameter.copy_((torch.randn(parameter.shape, device=parameter.device) * 100).clamp(-448, 448))
    elif "norm" in name:
        parameter.fill_(1)
    elif parameter.is_floating_point() and parameter.ndim > 1:
        parameter.normal_(std=SPREAD)
    elif name.endswith(("g_idx", "qzeros")):
        parameter.zero_()  # which vLLM does not read


@register_model_loader("random")
class Loader(DummyModelLoader):
    """Engines load side by side. They take turns at the GPU, and none goes on to compile until all races are over."""

    def load_model(self, vllm_config, model_config, **named):
        folder = Path(model_config.model)
        self.turn = FileLock(folder.parent / "gpu.lock")
        if gemmsmith.vllm.is_asked_for(vllm_config):
            self.arrange_races(model_config)
        model = super().load_model(vllm_config, model_config, **named)
        torch.cuda.empty_cache()
        (folder / "loaded").touch()
        while not (folder.parent / "loaded").exists():
            time.sleep(0.1)
        return model

    def load_weights(self, model, model_config):
        with self.turn:
            for name, parameter in model.named_parameters():
                randomise(name, parameter.data)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def arrange_races(self, model_config):
        """Where each size has its own verdict, those that are never timed need no race. DeepGEMM compiles for each."""
        from gemmsmith.vllm import race, takeover

        raced, raced_norm, every_size = takeover.Takeover._raced, takeover.Takeover._raced_norm, takeover.sizes_to_race

        def in_turn(speedups, *arguments):
            with self.turn:
                return speedups(*arguments)

        def timed_sizes(captured, largest):
            return sorted(m for m in {*captured, *model_config.hf_config.timed_prefills} if m <= largest)

        def raced_where_it_counts(self, site, our_layer):
            takeover.sizes_to_race = timed_sizes if our_layer is site.layer else every_size
            return raced(self, site, our_layer)

        def raced_at_every_size(self, site):
            takeover.sizes_to_race = every_size
            return raced_norm(self, site)

        race.speedups, race.norm_speedups = partial(in_turn, race.speedups), partial(in_turn, race.norm_speedups)
        takeover.Takeover._raced, takeover.Takeover._raced_norm = raced_where_it_counts, raced_at_every_size


class Watcher:
    """vLLM adds these methods to its worker. Results go through files, since its RPC takes only plain values."""

    def _watch_steps(self, action):
        head = self.get_model().logits_processor
        self.step_hook = head.register_forward_hook(lambda *call: action(call[-1]))

    def watch_logits(self):
        self.seen_logits = []
        self._watch_steps(lambda logits: self.seen_logits.append(logits.float().cpu()))

    def save_logits(self, file, step):
        self.step_hook.remove()
        np.save(file, self.seen_logits[step].numpy())
        self.seen_logits.clear()

    def watch_kernels(self):
        """A kernel that no model has marks each step."""
        self._watch_steps(lambda logits: torch.cuda._sleep(1))
        self.kernel_profiler = profile(activities=[ProfilerActivity.CUDA])
        self.kernel_profiler.start()

    def save_kernels(self, file):
        self.step_hook.remove()
        self.kernel_profiler.stop()
        events = [event for event in self.kernel_profiler.events() if event.device_type.name == "CUDA"]
        kernels = sorted((event.time_range.start, event.time_range.end, event.name) for event in events)
        Path(file).write_text(json.dumps(kernels))
