"""What follows from the declarations of a call's arguments."""

import inspect
import re
from pathlib import Path

import pytest
from sweep import random_workload

from gemmsmith import Function
from gemmsmith.tuner.manifest import format
from gemmsmith.tuner.manifest.versions import FIRST_FORMAT, LATER_EXTRAS, format_of
from gemmsmith.tuner.workload.arguments import EXTRAS


def test_the_docs_list_each_argument_as_it_is_declared():
    text = (Path(__file__).parents[1] / "docs" / "python.md").read_text(encoding="utf-8")
    table = re.search(r"\| argument \| is \|\n.*\n((?:\|.*\n)+)", text)[1]
    assert table.splitlines() == [f"| `{each.name}` | {each.meaning} |" for each in EXTRAS]


@pytest.mark.parametrize("argument", EXTRAS, ids=lambda each: each.name)
def test_an_argument_is_a_keyword_and_a_buffer(argument):
    assert inspect.signature(Function.__call__).parameters[argument.name].default is None
    assert format.Word(buffer=argument.name).buffer == argument.name


def test_a_later_argument_comes_only_with_a_later_field():
    """Or stored kernels would ignore it, and older readers would call its manifests damaged."""
    workloads = list(map(random_workload, range(200)))
    for argument in LATER_EXTRAS:
        formats = {format_of(each) for each in workloads if argument.applies(each)}
        assert formats and FIRST_FORMAT not in formats, argument.name


def test_a_path_has_a_max_m_in_writing_only_if_it_is_set():
    assert "max_m" not in format.Path(m_multiple=1, launches=()).model_dump_json()
    assert format.Path(m_multiple=1, max_m=8, launches=()).model_dump()["max_m"] == 8
