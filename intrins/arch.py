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
        Arch(89, 99 * KIB, 128),
        Arch(90, 227 * KIB, 132),
        Arch(100, 227 * KIB, 148),
        Arch(120, 99 * KIB, 170),
    )
}


def parse_arch(text: str) -> Arch:
    """The architecture that `text` names: sm_90, sm90, sm_90a, 90 or 9.0."""
    match = re.fullmatch(r"(?:sm_?)?([0-9]+)\.?([0-9])a?", text.strip().lower())
    if not match or (name := f"sm_{match[1]}{match[2]}") not in ARCHS:
        raise ValueError(f"{text!r} is not a supported architecture; use one of {', '.join(ARCHS)}")
    return ARCHS[name]
