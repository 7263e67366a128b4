from hypothesis import strategies as st

from gemmsmith.tuner.workload.fields import Workload

TYPES = [{"dtype": dtype} for dtype in ("f64", "f32", "tf32", "f16", "bf16", "e4m3", "s8", "u8", "s4", "u4")]
TYPES += [{"a_dtype": "u8", "b_dtype": "s8"}, {"sparse": "a"}, {"dtype": "s8", "sparse": "b"}]
TYPES += [{"b_dtype": "u4", "group_size": 32, "zero_point": True}]
sizes = st.integers(1, 300) | st.sampled_from([1, 1024, 4096, 50257])


@st.composite
def workloads(draw):
    fields = draw(st.sampled_from(TYPES)) | {name: draw(sizes) for name in "mnk"}
    fields |= {name: draw(st.sampled_from(["row", "col"])) for name in ("a_layout", "b_layout")}
    plain = Workload.parse(fields)
    for name, operand in plain.operands.items():
        if name != plain.packed_operand:
            fields[f"ld{name}"] = draw(st.none() | st.integers(operand.length, operand.length + 20))
            fields[f"{name}_offset_factor"] = draw(st.sampled_from([None, None, 1, 2, 4]))
    batch = 1 if plain.packed_operand else draw(st.sampled_from([1, 1, 3]))
    return Workload.parse(fields | {"batch": batch, "add_c": draw(st.booleans())})
