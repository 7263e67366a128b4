from functools import partial
from xml.etree import ElementTree

import pytest
from cases import parse
from stand_in import StandInRunner, stand_in_gpu

from gemmsmith.intrins.arch import ARCHS
from gemmsmith.tuner.bench.chart import speedup_chart
from gemmsmith.tuner.bench.rows import measure, summary
from gemmsmith.tuner.search.tuning import Tuner
from gemmsmith.tuner.space.draft import draft
from gemmsmith.tuner.workload.roofline import floor_us, least_bytes


def test_a_loss_is_summarised_and_drawn_and_a_name_stays_text():
    with Tuner(stand_in_gpu(), partial(StandInRunner, speedup=0.5)) as tuner:
        loss = measure(tuner, "<b>&", draft(parse("16x512x512")[0], ARCHS["sm_90"]), peers=False)
    rows = [loss, loss.model_copy(update={"speedup": 8.0, "name": "win"})]
    assert summary(rows).startswith("2.000× tuned cuBLASLt in geometric mean (0.500× with a kernel between)")
    assert summary(rows).endswith("the worst row is 0.500×, and cuBLASLt is faster on 1 of 2")
    texts = list(ElementTree.fromstring(speedup_chart(rows)).itertext())
    assert {"<b>&  16×512×512", "0.50×", "8.00×"} <= set(texts)


def test_the_roofline_counts_packed_bytes_and_knows_its_limits():
    assert least_bytes(parse("1x128x128 b_dtype=s4 group_size=128")[0]) == 256 + (8192 + 256) + 256
    assert floor_us("NVIDIA H200", parse("8192x8192x8192")[0]) == pytest.approx(2 * 8192**3 / 989e6)
    assert floor_us("Unknown", parse("8x8x8")[0]) is None
