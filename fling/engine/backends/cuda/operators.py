"""The operators that may be captured: they never wait for the GPU, read nothing on the host, and are repeatable.

A capture that meets a wait can leave torch's allocator in disorder, so nothing is tried that is not listed here.
"""

import torch

from fling.engine.cohort.graph import Graph, OnCopies, is_aten, values_in
from fling.engine.cohort.rules import RULES, is_pointwise, name_of

_ALSO = frozenset(
    """
    addmm addmv baddbmm mv dot all all.dim all.dims any any.dim any.dims amin argmin max max.dim min min.dim logsumexp
    std.correction std_mean.correction var.correction var_mean.correction linalg_vector_norm norm.ScalarOpt_dim
    gather scatter.value scatter_add index.Tensor index_select embedding_dense_backward
    select_backward slice_backward diagonal diagonal_backward diag_embed tril triu flip repeat constant_pad_nd
    native_layer_norm native_layer_norm_backward _prelu_kernel _prelu_kernel_backward glu glu_backward
    binary_cross_entropy binary_cross_entropy_backward mse_loss mse_loss_backward huber_loss smooth_l1_loss
    _foreach_add.List _foreach_add_.List _foreach_sub.List _foreach_norm.Scalar
    native_dropout bernoulli_.float normal_ uniform_ rand rand_like randint randint.low randn randn_like
    """.split()  # noqa: SIM905
)
"""Beside the pointwise operators and those with a stacking rule of their own."""
_MASKS = torch.bool, torch.uint8
"""Indexing with one counts its entries on the host."""
_ADD_IN_ANY_ORDER = {'_adaptive_avg_pool2d_backward', 'adaptive_max_pool2d_backward'}


def why_not_capturable(graph: Graph) -> str | None:
    """``None`` if a CUDA graph can stand for these operators. What is not ATen's is a function of the rewrites."""
    for node in graph.nodes:
        op = node.op.op if isinstance(node.op, OnCopies) else node.op
        if is_aten(op):
            listed = is_pointwise(op) or op in RULES or name_of(op) in _ALSO
            masks = name_of(op) == 'index.Tensor' and any(x.dtype in _MASKS for x in values_in(node.args[1]))
            if not listed or masks or name_of(op) in _ADD_IN_ANY_ORDER:
                return f'{op} is not known to be safe in a CUDA graph'
    values = {*graph.outputs.values(), *(x for node in graph.nodes for x in values_in((*node.args, *node.outs)))}
    devices: set[torch.device] = {value.device for value in values}
    return 'a CUDA graph cannot hold the tensors that are on another device' if len(devices) > 1 else None
