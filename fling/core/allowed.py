"""The operators that a saved program may use. ATen also has some that read files, print, or rewrite storage."""

import functools
import re

import torch

from fling.core.steps import SIZE_OPERATORS
from fling.utils.torch_internals import OpOverloadPacket, has_kernel

_LISTED = {
    'creating and copying': """
        arange empty empty_like empty_strided eye full full_like linspace logspace new_empty new_empty_strided
        new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like fill zero copy clone _to_copy
        _local_scalar_dense _assert_async
    """,
    'random': """
        bernoulli cauchy exponential geometric log_normal multinomial normal poisson rand rand_like randint
        randint_like randn randn_like random randperm uniform native_dropout _standard_gamma _sample_dirichlet
    """,
    'shapes': """
        alias as_strided detach diagonal expand permute select slice split split_with_sizes unsafe_split squeeze t
        transpose unbind unfold unsqueeze view _unsafe_view view_as_complex view_as_real _conj cat stack
        constant_pad_nd diag_embed flip repeat repeat_interleave roll tril triu pixel_shuffle pixel_unshuffle
        reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d im2col col2im
    """,
    'indexing': """
        gather index index_add index_copy index_fill index_put _index_put_impl index_select masked_fill masked_scatter
        masked_select nonzero scatter scatter_add scatter_reduce select_scatter slice_scatter take where embedding
        embedding_dense bincount bucketize histc isin searchsorted _unique2 unique_dim unique_consecutive
    """,
    'reductions': """
        all any amax amin aminmax argmax argmin count_nonzero cummax cummin cumprod cumsum kthvalue logcumsumexp
        logsumexp max mean median min mode nanmedian nansum norm prod sort std std_mean sum topk trace var var_mean
        renorm floor_divide linalg_vector_norm _cdist_forward _cdist _euclidean_dist dist
    """,
    'linear algebra': """
        addbmm addmm addmv addr baddbmm bmm dot mm mv linalg_cross linalg_cholesky_ex cholesky_solve linalg_inv_ex
        linalg_pinv linalg_qr linalg_solve_triangular _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet
        _linalg_solve_ex _linalg_svd _fft_c2c _fft_c2r _fft_r2c
    """,
    'layers': """
        convolution avg_pool1d avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
        max_pool2d_with_indices max_pool3d_with_indices upsample_bilinear2d upsample_nearest2d native_batch_norm
        _native_batch_norm_legit _native_batch_norm_legit_no_training native_group_norm native_layer_norm _softmax
        _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data
        _scaled_dot_product_flash_attention_for_cpu celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu
        log_sigmoid log_sigmoid_forward mish _prelu_kernel relu sigmoid silu softplus tanh threshold
    """,
    'losses': """
        binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss nll_loss nll_loss_forward nll_loss2d
        nll_loss2d_forward smooth_l1_loss soft_margin_loss
    """,
}
_NAMES = frozenset(name for names in _LISTED.values() for name in names.split())


@functools.lru_cache(maxsize=1024)
def is_allowed(name: str) -> bool:
    """Whether it is arithmetic on sizes, pointwise by torch's own tag, or listed above (also in place or backward)."""
    if name in SIZE_OPERATORS:
        return True
    match = re.fullmatch(r'aten\.(_{0,2}[a-z][a-z0-9_]*)\.(\w+)', name, re.ASCII)
    packet = match and getattr(torch.ops.aten, match[1], None)
    if not match or not isinstance(packet, OpOverloadPacket) or match[2] not in packet.overloads():
        return False
    op = getattr(packet, match[2])
    if not has_kernel(op.name()):  # TorchScript has overloads of the same names for lists and text.
        return False
    if torch.Tag.inplace_view in op.tags:
        return False
    base = match[1].removeprefix('_foreach_').removesuffix('_').removesuffix('_backward')
    plain = getattr(torch.ops.aten, base, None)
    overloads = [getattr(plain, item) for item in plain.overloads()] if isinstance(plain, type(packet)) else []
    return base in _NAMES or any(torch.Tag.pointwise in overload.tags for overload in (op, *overloads))
