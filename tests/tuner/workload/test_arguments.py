"""What follows from the declarations of a call's arguments."""

import re
from pathlib import Path

from gemmsmith.tuner.manifest import format
from gemmsmith.tuner.workload.arguments import EXTRAS


def test_the_docs_list_each_argument_as_it_is_declared():
    text = (Path(__file__).parents[3] / "docs" / "python.md").read_text(encoding="utf-8")
    table = re.search(r"\| argument \| is \|\n.*\n((?:\|.*\n)+)", text)[1]
    assert table.splitlines() == [f"| `{extra.name}` | {extra.meaning} |" for extra in EXTRAS]


def test_a_path_has_a_max_m_in_writing_only_if_it_is_set():
    assert "max_m" not in format.Path(m_multiple=1, launches=()).model_dump_json()
    assert format.Path(m_multiple=1, max_m=8, launches=()).model_dump()["max_m"] == 8
