"""PyTorch's private names are all in two modules, and the installed release has each."""

import ast
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

import gemmsmith  # noqa: E402
from gemmsmith.tuner.runtime import inductor_internals, torch_internals  # noqa: E402
from gemmsmith.tuner.runtime.torch_internals import USED_IN_PLACE  # noqa: E402

HOMES = [Path(module.__file__).resolve() for module in (torch_internals, inductor_internals)]
PRIVATE_PATH = r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*(?:\.\w+)*"
FOLDERS = [Path(gemmsmith.__file__).parent / name for name in ("torch", "models", "tuner/runtime", "tuner/epilogue")]
OTHERS = [path for folder in FOLDERS for path in folder.rglob("*.py") if path.resolve() not in HOMES]


def owner(path):
    found = resolve_name(path)
    return found() if isinstance(found, type) else found


def test_each_private_name_exists():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    for path in set(re.findall(PRIVATE_PATH, "".join(home.read_text() for home in HOMES))):
        if path.startswith("torch._C._cuda_") and not torch.version.cuda:
            assert f"def {path.rpartition('.')[2]}(" in stubs
        elif "custom_extern" not in path or torch.__version__ >= "2.11":
            resolve_name(path)
    for path, names in USED_IN_PLACE.items():
        assert [name for name in names if not hasattr(owner(path), name)] == []
    assert [argument.is_write for argument in torch_internals.arguments_of(torch.ops.aten.neg_.default)] == [True]


def test_no_other_module_has_one():
    listed = {name for names in USED_IN_PLACE.values() for name in names}
    owners = [*map(owner, USED_IN_PLACE), torch.Tensor, torch.ops.aten.neg_.default]
    private = {name for found in owners for name in dir(found) if re.match("_[a-z]", name)} - listed
    for path in OTHERS:
        nodes = list(ast.walk(ast.parse(text := path.read_text())))
        read = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"]
        assert {node.attr for node in read} & private == set(), path
        assert re.findall(PRIVATE_PATH.replace(r"\b", r"(?<![\w.])"), text) == [], path
