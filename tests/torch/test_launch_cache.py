"""The copies that every operator makes of inputs that a kernel cannot read."""

import pytest

torch = pytest.importorskip("torch", reason="needs PyTorch, an optional extra")

from gemmsmith.torch.operators.launch_cache import with_copies  # noqa: E402

FIT, STRIDED, MISALIGNED = torch.arange(8.0), torch.arange(8.0).view(2, 4).T, torch.arange(9.0)[1:]


def test_only_inputs_that_are_strided_or_misaligned_are_copied():
    given = FIT, STRIDED, MISALIGNED, MISALIGNED
    passed = with_copies(3, lambda *tensors: tensors, pytest.fail, *given)
    assert [ours is theirs for ours, theirs in zip(passed, given, strict=True)] == [True, False, False, True]
    assert all(map(torch.equal, passed, given))
    assert all(tensor.is_contiguous() and not tensor.data_ptr() % 16 for tensor in passed[:3])


def test_a_call_whose_inputs_are_all_fit_is_not_made_again():
    refusals = []
    assert with_copies(1, pytest.fail, lambda: refusals.append("refused"), FIT, MISALIGNED) is None
    assert refusals == ["refused"]
