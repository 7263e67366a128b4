"""What the tests of `from_pretrained` share."""

import shutil

import pytest
from quantised_checkpoints import CASES, edit_tensors, write
from quantised_gpu import quantised_gpu

DOWN, EXPERT = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.experts.1.up_proj"
NARROW = {"hidden_size": 128, "intermediate_size": 128}


@pytest.fixture
def gpu(mock, tmp_path_factory):
    with quantised_gpu(mock, tmp_path_factory.mktemp("gpu")) as gpu:
        yield gpu


@pytest.fixture(scope="module")
def originals():
    return {}


@pytest.fixture
def written(originals, tmp_path, tmp_path_factory):
    """Puts a case's checkpoint in `tmp_path`, and gives its dequantised model."""

    def put(name):
        if name not in originals:
            originals[name] = (folder := tmp_path_factory.mktemp(name)), write(CASES[name], folder)
        shutil.copytree(originals[name][0], tmp_path, dirs_exist_ok=True)
        return originals[name][1]

    return put


def having(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: tensor}))
