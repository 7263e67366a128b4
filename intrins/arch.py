"""GPU architectures. Sizes are from the CUDA programming guide's table of compute capabilities."""

import re
from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class Arch:
    number: int
    shared_bytes: int  # the most that one block may have
    multiprocessors: int  # of a typical card: what a draft assumes

    @property
    def name(self) -> str:
        return f"sm_{self.number}"

    @property
    def compiler_target(self) -> str:
        """wgmma and setmaxnreg exist only in Hopper's own variant."""
        return "sm_90a" if self.number == 90 else self.name


ARCHS = {
    arch.name: arch
    for arch in (
        Arch(75, 64 * KIB, 40),
        Arch(80, 163 * KIB, 108),
        Arch(86, 99 * KIB, 84),
        Arch(87, 163 * KIB, 16),
        Arch(89, 99 * KIB, 128),
        Arch(90, 227 * KIB, 132),
        Arch(100, 227 * KIB, 148),
        Arch(103, 227 * KIB, 148),
        Arch(110, 227 * KIB, 20),
        Arch(120, 99 * KIB, 170),
        Arch(121, 99 * KIB, 48),
    )
}


# sm_90's cubins are built for sm_90a, and CUDA promises nothing between Tegra's Orin and any other GPU.
ISOLATED = (87, 90)


def compatible_archs(device: str) -> list[str]:
    """Those whose cubins run on a GPU of `device`, nearest first: of its major version, and no higher a minor one.

    `device` need not be in ARCHS. A kernel must also fit its shared memory, which a later GPU may have less of.
    """
    number = int(device.removeprefix("sm_"))
    earlier = () if number in ISOLATED else reversed(range(number // 10 * 10, number))
    return [
        name
        for candidate in (number, *(n for n in earlier if n not in ISOLATED))
        if (name := f"sm_{candidate}") in ARCHS
    ]


def parse_arch(text: str) -> Arch:
    """The architecture that `text` names: sm_90, sm90, sm_90a, 90 or 9.0."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]+)\.?([0-9])a?", text.strip().lower())
    if not match or (name := f"sm_{match[1]}{match[2]}") not in ARCHS:
        raise ValueError(f"{text!r} is not a supported architecture; use one of {', '.join(ARCHS)}")
    return ARCHS[name]
