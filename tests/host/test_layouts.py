"""Copies of a batch that keep its strides, offsets and overlap."""

import numpy as np
import pytest
import torch

from runner.devices.pytorch import places
from runner.host import layouts
from runner.storage.weights import fingerprint

TABLE = torch.arange(48.0).reshape(6, 8)
VIEWS = {
    "plain": TABLE,
    "transposed": TABLE.T,
    "with gaps": TABLE[1:, 2::3],
    "expanded": TABLE[2].expand(3, 8),
    "windows": TABLE.flatten()[3:].unfold(0, 4, 2),
    "scalar": TABLE[2, 3],
    "booleans": (TABLE > 9)[1:, 1:],
    "complex": torch.complex(TABLE, -TABLE)[1:, ::2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_copy_has_the_values_and_the_layout_in_memory_of_its_own(view):
    copy = layouts.copy_together({"x": view}, places.HOST)["x"]
    assert torch.equal(copy, view)
    assert copy.stride() == view.stride()
    assert copy.storage_offset() == view.storage_offset()
    assert layouts.sharing_memory({"copy": copy, "view": view}) == []


@pytest.mark.parametrize("view", [TABLE.T, TABLE[:1, 2]], ids=["transposed", "one element of a column"])
def test_a_fingerprint_does_not_depend_on_the_layout(view):
    assert fingerprint({"x": view}) == fingerprint({"x": torch.tensor(view.tolist())})


def of_one_array():
    array = np.arange(8, dtype=np.float32)
    return torch.from_numpy(array[:6]), torch.from_numpy(array[2:])


def of_two_types():
    numbers = torch.arange(8.0)
    return numbers[:6], numbers.view(torch.int32)[2:]


@pytest.mark.parametrize("make", [of_one_array, of_two_types])
def test_a_write_reaches_the_copy_that_overlaps_and_no_original(make):
    originals = dict(zip("ab", make(), strict=True))
    together, apart = layouts.copy_together(originals, places.HOST), layouts.copy_apart(originals)
    together["a"].zero_()
    apart["a"].zero_()
    assert (together["b"] == 0).tolist() == [True] * 4 + [False] * 2
    assert apart["b"].all()
    assert originals["b"].all()


def test_a_late_slice_of_a_large_tensor_does_not_cost_all_of_it():
    view = torch.arange(1e6)[-5:]
    copy = layouts.copy_together({"x": view}, places.HOST)["x"]
    assert torch.equal(copy, view)
    assert copy.untyped_storage().nbytes() < 2 * layouts.LARGEST_OFFSET


def test_tensors_without_a_plain_layout_keep_their_values():
    numbers = torch.complex(TABLE, TABLE)
    batch = {"x": numbers, "conjugate": numbers.conj(), "empty": TABLE[:0], "sparse": TABLE.to_sparse()}
    torch.testing.assert_close(layouts.copy_together(batch, places.HOST), batch)
