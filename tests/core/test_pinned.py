import torch

from videodit.core.pinned import OnHost, Slabs
from videodit.planning.memory_tracker import MemoryTracker

CPU = torch.device("cpu")


def test_tensors_of_a_slab_keep_their_values_and_strides():
    slabs = Slabs(CPU)
    tensors = [torch.randn(5, 7).T, torch.arange(3), torch.randn(()), torch.ones(900).bfloat16()]
    copies = [slabs.copy_of(tensor) for tensor in 3 * tensors]
    for copy, tensor in zip(copies, 3 * tensors, strict=True):
        assert copy.equal(tensor) and copy.stride() == tensor.stride()


def test_a_tensor_comes_back_from_the_host_as_it_was():
    for tensor in (torch.randn(3, 37, 11), torch.randn(8, 4).T.bfloat16()):
        assert OnHost(tensor).back().equal(tensor)


def test_wan_14b_wastes_little_pinned_memory():
    with MemoryTracker.faking(pins=True) as tracker:
        shapes = 40 * (8 * [(5120, 5120)] + 2 * [(5120, 13824)])
        slabs = Slabs(CPU)
        held = [slabs.empty_like(torch.empty(shape, dtype=torch.bfloat16)) for shape in shapes]
        weights = tracker.now.host
        assert weights < 1.06 * sum(tensor.nbytes for tensor in held)
        waiting = OnHost(tokens := torch.empty(1, 32760, 5120, dtype=torch.bfloat16))
        assert waiting and tracker.now.host - weights < 1.05 * tokens.nbytes
