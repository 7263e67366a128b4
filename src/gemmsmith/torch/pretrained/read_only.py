"""The tensor that a quantised layer gives as its `weight` or `bias`. It is a copy, so an edit would be lost."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import torch

from gemmsmith.torch.operators.registry import Tensor
from gemmsmith.tuner.errors import GemmsmithError
from gemmsmith.tuner.runtime.torch_internals import (
    arguments_of,
    is_alias_of,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
)


def refuse_edit(name: str) -> NoReturn:
    raise GemmsmithError(
        f"the {name} of a quantised layer cannot be changed, as the layer is packed for its kernel; "
        "change the checkpoint and load it again, work on a clone, or leave an adapter unmerged"
    )


class ReadOnly(torch.Tensor):  # type: ignore[misc]
    """Its views are read-only too. Whatever is computed or copied from it is an ordinary tensor."""

    origin: tuple[object, str] | None = None  # the layer and the attribute, if it is the whole of that

    def __new__(cls, inner: Tensor) -> Any:
        layout = inner.shape, inner.stride(), inner.storage_offset()
        return make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner: Tensor) -> None:
        self.inner = inner

    @classmethod
    def deferred(
        cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Its values are made when they are first read. Most readers want only its type or its device."""
        tensor = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.make = make
        return tensor

    @cached_property
    def inner(self) -> Tensor:
        return self.make().to(self.device)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        arguments = arguments_of(operator)
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | dict(kwargs or {})
        if _among([given.get(argument.name) for argument in arguments if argument.is_write]):
            refuse_edit("weight or bias")
        sources = _among(given)

        def guarded(result: Tensor) -> Tensor:
            for source in sources:
                if is_alias_of(result, source.inner):
                    with torch.inference_mode(source.is_inference()):  # as PyTorch requires of a view
                        return ReadOnly(result)
            return result

        args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, guarded, operator(*args, **kwargs))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_edit("weight or bias")
        super().__setattr__(name, value)

    # These two let torch.compile see through it.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors: Mapping[str, Tensor], *_: object) -> "ReadOnly":
        return ReadOnly(tensors["inner"])

    # The rest read a tensor's memory without an operator, and a wrapper has none of its own.
    def data_ptr(self) -> int:
        return int(self.inner.data_ptr())

    def storage(self) -> Any:
        return self.inner.storage()

    def tolist(self) -> Any:
        return self.inner.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.inner.numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return self.clone().__dlpack__(**options)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __format__(self, specification: str) -> str:
        return format(self.inner, specification)

    def __repr__(self) -> str:
        return f"ReadOnly({self.inner!r})"


def _among(values: object) -> list[ReadOnly]:
    return [value for value in tree_leaves(values) if isinstance(value, ReadOnly)]
