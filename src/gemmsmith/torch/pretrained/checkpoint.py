"""A checkpoint's safetensors files, and the quantised matrices in them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from typing import NoReturn

from safetensors import SafetensorError, safe_open

from gemmsmith.models.formats import Format
from gemmsmith.models.layers import stacked_shape
from gemmsmith.models.sources.quantisation import Quantisation
from gemmsmith.models.sources.safetensors import Tensor as Header
from gemmsmith.models.sources.safetensors import Tensors, matrix_of
from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.torch.pretrained.stored import Stored, refuse
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload

STACKS = ("gate_up_proj", "down_proj")

_LAYOUTS = ("", "gptq", "gptq_v2", "awq")
_SUPPORTED = (
    "4- and 8-bit GPTQ, AWQ, compressed-tensors W4A16, W8A16, W8A8 and W4A8 in FP8, FP8, MXFP8, MXFP4 and NVFP4"
)
_FLOATS = ("F16", "BF16", "F32", "F64")
# Experts in one tensor have their parts beside it. These are the endings, and what a single matrix calls each.
_STACKED = {"": "weight", "_blocks": "weight", "_scales": "weight_scale", "_bias": "bias"}
_STACKED |= {"_scale_inv": "weight_scale_inv", "_scale": "weight_scale", "_activation_scale": "activation_scale"}


def check_config(name: str, quantisation: Quantisation) -> None:
    """Refuses what the config alone rules out, before any weights are downloaded."""
    if quantisation.rotates:
        refuse(name, "rotates activations between its layers (transform_config or rotation), which no kernel does")
    if quantisation.layout not in _LAYOUTS:
        refuse(name, f"is in {quantisation.layout} layout; only GPTQ's and AWQ's GEMM can be read")
    formats = [
        stored_format
        for stored_format in (quantisation.rest, *(rule.format for rule in quantisation.rules))
        if stored_format
    ]
    if formats and not any(map(_has_kernels, formats)):
        _refuse_format(name, formats[0])
    if quantisation.unknown:
        problem = f"has the quantisation setting {quantisation.unknown[0]}, which gemmsmith does not know"
        refuse(name, f"{problem}, and which could change what the weights mean; if it does not, remove it")


class Checkpoint:
    def __init__(self, files: Iterable[str], quantisation: Quantisation) -> None:
        self._quantisation, self._files = quantisation, {}
        self.modules: dict[str, Tensors] = {}  # by path, and then by the last part of each name
        self.taken: set[str] = set()  # the paths whose tensors are a `Stored`'s to read or refuse
        for name in files:
            if not name.endswith(".safetensors"):
                refuse(name, "is not a safetensors file, which a quantised checkpoint must be")
            try:
                file = safe_open(name, "pt")
            except (OSError, SafetensorError) as error:
                refuse(name, f"cannot be read ({error}); download it again")
            for key in file.offset_keys():
                part, (path, _, last) = file.get_slice(key), key.rpartition(".")
                self.modules.setdefault(path, {})[last] = Header(dtype=part.get_dtype(), shape=part.get_shape())
                self._files[key] = file

    def quantised(self) -> Iterator[str]:
        """The paths of single matrices."""
        for path, own in self.modules.items():
            if "qweight" in own or "weight_packed" in own or _is_narrow(own.get("weight")):
                yield path

    def stacks(self) -> Iterator[str]:
        """The paths of experts whose quantised weights are stacked."""
        for path, own in self.modules.items():
            if _is_narrow(own.get(STACKS[0]) or own.get(f"{STACKS[0]}_blocks")):
                yield path

    def scaled_activations(self) -> Iterator[tuple[str, int]]:
        """The path and width of each activation whose result AWQ divides, where no layer could take that over."""
        for path, own in self.modules.items():
            if self._quantisation.layout == "awq" and own.keys() == {"scales"} and len(own["scales"].shape) == 1:
                yield path, own["scales"].shape[0]

    def stored(self, path: str, alias: str, n: int, k: int, bias: bool, kind: type = object) -> Stored:
        """`alias` is its path in the model and `kind` its module's class, either of which a config may use instead."""
        own, divides = self.modules[path], self._quantisation.divides
        found, read = self._format([path, alias], own, kind), lambda name: self._read(f"{path}.{name}")
        self.taken.add(path)
        return Stored(path, own, read, found, self._layout(own), divides, n, k, bias)

    def stacked(self, path: str, alias: str, stack: str, shape: tuple[int, int, int], bias: bool) -> list[Stored]:
        """One for each expert. `shape` is [experts, n, k]."""
        own, (groups, n, k) = self.modules[path], shape
        for name in own:
            if name.startswith(stack) and (
                name.removeprefix(stack) not in _STACKED or own[name].shape[:1] != (groups,)
            ):
                refuse(f"{path}.{name}", f"is no part of {groups} stacked experts that can be read")
        keys = {_STACKED[name.removeprefix(stack)]: name for name in own if name.startswith(stack)}
        headers = {part: Header(dtype=own[name].dtype, shape=own[name].shape[1:]) for part, name in keys.items()}
        if len(blocks := headers["weight"].shape if "weight" in headers else ()) == 3:  # gpt-oss's, of 16 bytes
            headers["weight"] = Header(dtype=headers["weight"].dtype, shape=(blocks[0], blocks[1] * blocks[2]))
        if turned := self._has_rows_for_inputs(path):
            headers = {part: Header(dtype=header.dtype, shape=header.shape[::-1]) for part, header in headers.items()}
        found = self._format([f"{path}.{stack}", f"{alias}.{stack}"], headers)
        reads = (partial(self._read_one, path, keys, group, turned) for group in range(groups))
        self.taken.add(path)
        divides = self._quantisation.divides
        return [Stored(f"{path}.{stack}", headers, read, found, "", divides, n, k, bias) for read in reads]

    def _has_rows_for_inputs(self, path: str) -> bool:
        """As Qwen3-VL's experts do. One of the two stacks may be square, but never both."""
        up, down = (self.modules[path].get(stack) for stack in STACKS)
        return bool(up and down and (found := stacked_shape(up.shape, down.shape, gated=True)) and found[2] == "row")

    def _layout(self, own: Tensors) -> str:
        return self._quantisation.layout if "qweight" in own else ""

    def _format(self, paths: list[str], own: Tensors, kind: type = object) -> Format:
        classes = [base.__name__ for base in kind.__mro__]
        declared = self._quantisation.format_of(paths, spared=False, tower=False, classes=classes)
        if declared and not _has_kernels(declared):
            _refuse_format(paths[0], declared)
        if not (found := matrix_of(own, declared)) or not found[2].b_dtype or not found[2].quantised:
            tensors = ", ".join(f"{name} {header.dtype} {list(header.shape)}" for name, header in own.items())
            refuse(paths[0], f"is not stored as {declared.title if declared else 'any known format'} is: {tensors}")
        return found[2]

    def _read(self, key: str) -> Tensor:
        return self._files[key].get_tensor(key)

    def _read_one(self, path: str, keys: Mapping[str, str], group: int, turned: bool, part: str) -> Tensor:
        key = f"{path}.{keys[part]}"
        tensor = self._files[key].get_slice(key)[group]
        return tensor.t() if turned else tensor


@cache
def _has_kernels(declared: Format) -> bool:
    try:
        Workload.parse(declared.fields("bf16", 1024) | {"m": 1, "n": 1024, "k": 1024})
    except InvalidInput:
        return False
    return declared.b_dtype is not None


def _refuse_format(path: str, declared: Format) -> NoReturn:
    refuse(path, f"is {declared.title}, which no kernel takes; there are kernels for {_SUPPORTED}")


def _is_narrow(header: Header | None) -> bool:
    return header is not None and len(header.shape) > 1 and header.dtype not in _FLOATS
