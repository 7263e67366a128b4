"""A cubin's SASS, and a check of the waits that its compiler put between f64 matrix instructions."""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import nvidia

TOOLS = next(tool.parent for folder in nvidia.__path__ for tool in Path(folder).glob("*/bin/cuobjdump"))


class Instruction(NamedTuple):
    text: str
    signals: int  # the scoreboard that tells when its result is written; 7 for none
    waits: int  # a mask of scoreboards


def sass(cubin, *options):
    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [TOOLS / "cuobjdump", "-sass", *options, file.name]
        return subprocess.check_output(command, text=True, env={"PATH": str(TOOLS)})


def instructions(cubin):
    """Of the main kernel, 16 bytes each. The scheduler's fields are in the second word, from bit 41 on."""
    found = re.findall(r"\*/\s+([^/;]+);\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/", sass(cubin, "-fun", "gemm"))
    return [Instruction(text, int(word, 16) >> 46 & 7, int(word, 16) >> 52 & 63) for text, word in found]


def unawaited_sums(cubin):
    """Each DMMA that feeds the very next, around a loop, with no wait. One in between holds the unit long enough."""
    code, faults = instructions(cubin), []
    for start, first in enumerate(code):
        if not (written := re.search(r"DMMA\S* (R\d+),", first.text)) or first.signals == 7:
            continue
        seen, pending = set(), [start + 1]
        while pending:
            if (at := pending.pop()) in seen or code[at].waits >> first.signals & 1:
                continue
            seen.add(at)
            text = code[at].text
            if "DMMA" in text:
                if at <= start and re.search(rf", {written[1]}\b", text):
                    faults.append(f"{16 * start:#x} to {16 * at:#x}")
                continue
            if branch := re.search(r"BRA.* (0x\w+)", text):
                pending.append(int(branch[1], 16) // 16)
            if not re.match(r"EXIT|BRA 0x", text):
                pending.append(at + 1)
    return faults
