"""How checkpoints pack 4- and 8-bit integers into int32 words. The arrays may be NumPy's, or PyTorch's on a GPU."""

from typing import Any

Array = Any


def values_and_zeros(library: Any, layout: str, bits: int, qweight: Array, qzeros: Array) -> tuple[Array, Array]:
    """The [k, n] values and the [groups, n] zero points, one to a byte. `library` is `numpy` or `torch`."""
    if layout == "awq":
        return _awq_fields(library, qweight), _awq_fields(library, qzeros)
    if layout == "gptq":
        # Each zero is stored less one. GPTQModel subtracts from whole words, so a zero of 0 borrows from the next.
        qzeros = qzeros + sum(1 << place for place in range(0, 32, bits))
    return fields_of(library, qweight.T, bits).T, fields_of(library, qzeros, bits)


def fields_of(library: Any, words: Array, bits: int) -> Array:
    """Replaces each word of a row by its fields, from the low end."""
    data = words.flatten().view(library.uint8).reshape(len(words), -1)
    return nibbles(library, data) if bits == 4 else data


def nibbles(library: Any, data: Array) -> Array:
    """Each byte of a row becomes two, its low half first."""
    return library.stack((data & 15, data >> 4), -1).reshape(*data.shape[:-1], -1)


def _awq_fields(library: Any, words: Array) -> Array:
    """A word holds its even columns first, and then its odd ones."""
    return fields_of(library, words, 4).reshape(len(words), -1, 2, 4).mT.reshape(len(words), -1)
