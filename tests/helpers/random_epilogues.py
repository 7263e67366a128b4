"""Seeded random texts for the field `epilogue`, and random workloads that have one."""

import random

from sweep import random_workload

from gemmsmith.tuner.epilogue.language import FUNCTIONS
from gemmsmith.tuner.errors import InvalidInput
from gemmsmith.tuner.workload.fields import Workload

_STRIDES = ("ldb", "ldd", "stride_b", "stride_d")  # which were drawn for another N


def random_epilogue_workload(seed):
    """One of the sweep's workloads. Half have an N that blocks of columns divide."""
    draw = random.Random(f"epilogue {seed}")
    while True:
        fields = random_workload(draw.randrange(1 << 30)).fields() | {"activation": None, "add_c": None}
        if fields.get("out_dtype", "s32") == "s32" and fields.get("a_dtype", "f")[0] in "su":
            fields["out_dtype"] = "bf16"
        if draw.random() < 0.5 and "widths" not in fields:
            unit = draw.choice([8, 64, 128, 256])
            fields |= dict.fromkeys(_STRIDES) | {"n": -(-fields["n"] // unit) * unit}
        try:
            w = Workload.parse(fields)
            return Workload.parse(fields | {"epilogue": random_text(draw, w)})
        except InvalidInput:
            continue


def random_text(draw, w):
    return _Text(draw, w).text()


class _Text:
    """Every value stays finite and near 1, so that all of it can be verified."""

    def __init__(self, draw, w):
        self._draw, self._w = draw, w
        self._matrices = draw.random() < 0.75  # without them, it takes the other way through the kernel
        most = 256 if w.gate == "none" else 128
        self._widths = [1 << shift for shift in range(1, 9) if w.n % (1 << shift) == 0 and 1 << shift <= most]
        self._types = ["f32", "f64"] if w.out_dtype == "f64" else ["f16", "bf16", "f32", "e4m3", "e5m2"]
        self._statements, self._names = [], []

    def text(self):
        draw, further = self._draw, self._matrices and not self._w.top_k
        self._assign("t", "acc" if self._w.gate == "none" else draw.choice(["silu(gate) * up", "gate - up"]))
        self._assign("u", self._value(2))
        if further and draw.random() < 0.3:
            self._assign("y", self._value(2), "[m, n]", self._type(0.5))
        self._assign("d", f"{self._value(2)} + u * t", "[m, n]", self._type(0.15 * further))
        if further and draw.random() < 0.5:
            total = f"{draw.choice(['row_sum', 'row_max'])}({self._value(1)} * d)"
            rest = draw.choice([total, f"rsqrt(row_sum(d * d) / {self._w.n} + 1e-3) + {total}", f"{total} * last[m]"])
            self._statements.append(f"s[m]{self._type(0.2)} = {rest}")
        if further and self._widths and draw.random() < 0.3:
            width = draw.choice(self._widths)
            self._statements.append(f"blocks[m, n // {width}]{self._type(0.2)} = block_max(abs(d), {width}) / 4")
        return draw.choice(["; ", "\n"]).join(self._statements)

    def _assign(self, name, value, indices="", annotation=""):
        self._statements.append(f"{name}{indices}{annotation} = {value}")
        self._names.append(name)

    def _type(self, chance):
        return f": {self._draw.choice(self._types)}" if self._draw.random() < chance else ""

    def _value(self, depth):
        draw = self._draw
        if depth == 0:
            return draw.choice(self._names) if draw.random() < 0.5 else self._leaf()
        kind, x = draw.random(), self._value(depth - 1)
        if kind < 0.25 and self._matrices and self._widths:
            width = draw.choice([*self._widths, *self._widths[-1:] * 3])
            return draw.choice(
                [f"rotate_half({x}, {width})", f"block_max({x}, {width})", f"block_sum({x}, {width}) / 8"]
            )
        if kind < 0.6:
            operator, y = draw.choice(["+", "-", "*", "/", "<", ">=", "== 1 +"]), self._value(depth - 1)
            return f"({x} / (1 + abs({y})))" if operator == "/" else f"({x} {operator} {y})"
        name = draw.choice(list(FUNCTIONS))
        safe = {"exp": f"-abs({x})", "where": f"{x} > 0.25"} | dict.fromkeys(["log", "sqrt", "rsqrt"], f"1 + abs({x})")
        others = (self._value(depth - 1) for _ in range(FUNCTIONS[name].arity - 1))
        return f"{name}({', '.join([safe.get(name, x), *others])})"

    def _leaf(self):
        draw, name = self._draw, f"x{len(self._statements)}"
        row = draw.choice(["m", "m", "m", "m // 7", "m % 5"])
        column = draw.choice(["n", "n", "n", "n % 64", "n % 6", "n // 16", "n // 3"])
        indices = draw.choice([row, column, *[f"{row}, {column}"] * 2 * self._matrices, None, None])
        if not indices:
            return draw.choice(["0.3", "-2", "first", "second", "(n % 4)", "(m // 3 < 5)", "(n < 40)"])
        self._statements.append(f"{name}{self._type(0.4) or ': ' + self._w.out_dtype}")
        return f"{name}[{indices}]"
