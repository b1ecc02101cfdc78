"""A backend for `torch.compile` that notes what would keep each graph out of a CUDA graph."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from tests.cuda_rules.device import EVENTS
from videodit.models.blocks import wrap


def _obstacles(graph):
    if (node := get_first_incompatible_cudagraph_node(graph)) is not None:
        yield f"{node.target} cannot be captured"
    for node in graph.graph.nodes:
        if any(torch.is_tensor(x) and x.is_cpu for x in tree_leaves(node.meta.get("val"))):
            yield f"{node.target} is on the host"
        if hasattr(node.target, "_schema") and node.target._schema.is_mutable:
            yield f"{node.target} changes an input"


def _note(graph, inputs):
    EVENTS.update(("graph", finding) for finding in list(_obstacles(graph)) or ["safe"])
    return make_boxed_func(graph)


def install():
    """Compile with this backend, and with torch's own SDPA, since ours cannot be traced."""
    F.scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention
    wrap.BACKEND = aot_autograd(
        fw_compiler=_note,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
