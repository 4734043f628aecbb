"""The ATen operators that are stacked without a rule of their own, by their overloads' names.

A name belongs here only if ``tests/engine/test_operators.py`` compares it with a call for each client, and that test
fails for a name that it does not reach. Neither torch's ``pointwise`` tag nor the existence of a batching rule is
enough: the rules for ``index_fill``, ``roll``, ``_cdist_backward`` and ``linalg_lu_solve`` give wrong results for some
arguments, and that for ``adaptive_max_pool3d`` can crash.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


POINTWISE = _names("""
    add.Scalar add.Tensor sub.Scalar sub.Tensor rsub.Scalar rsub.Tensor mul.Scalar mul.Tensor
    div.Scalar div.Tensor div.Tensor_mode floor_divide fmod.Scalar fmod.Tensor remainder.Scalar remainder.Tensor
    addcdiv addcmul lerp.Scalar lerp.Tensor neg reciprocal abs sgn sign signbit copysign.Scalar copysign.Tensor
    pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor sqrt rsqrt hypot
    exp exp2 expm1 log log10 log1p log2 logaddexp logaddexp2 logit logit_backward
    xlogy.Tensor xlogy.Scalar_Other special_xlog1py special_entr
    sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh sinc deg2rad rad2deg
    erf erfc erfinv special_erfcx special_log_ndtr special_ndtri lgamma digamma polygamma
    ceil floor trunc frac round round.decimals nan_to_num
    clamp clamp.Tensor clamp_max clamp_max.Tensor clamp_min clamp_min.Tensor maximum minimum fmax fmin heaviside
    eq.Scalar eq.Tensor ne.Scalar ne.Tensor ge.Scalar ge.Tensor gt.Scalar gt.Tensor
    le.Scalar le.Tensor lt.Scalar lt.Tensor isinf isnan isneginf isposinf
    logical_and logical_not logical_or logical_xor bitwise_not bitwise_and.Scalar bitwise_and.Tensor
    bitwise_or.Scalar bitwise_or.Tensor bitwise_xor.Scalar bitwise_xor.Tensor
    where.self masked_fill.Scalar native_dropout_backward
    relu threshold threshold_backward leaky_relu leaky_relu_backward elu celu elu_backward gelu gelu_backward
    sigmoid sigmoid_backward tanh tanh_backward silu silu_backward mish mish_backward softplus softplus_backward
    hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid hardsigmoid_backward
    hardshrink hardshrink_backward softshrink softshrink_backward
""")
"""Each entry of the result depends on that entry of each argument, so the clients are one more axis to broadcast."""

BY_VMAP = _names("""
    addmm addmv baddbmm mv dot linalg_cross
    all all.dim all.dims any any.dim any.dims count_nonzero.dim_IntList
    amin aminmax argmin max max.dim min min.dim median median.dim kthvalue sort sort.stable topk
    nansum prod prod.dim_int logsumexp cumsum cumprod cummax cummin logcumsumexp
    std.correction std_mean.correction var.correction var_mean.correction linalg_vector_norm norm.ScalarOpt_dim dist
    gather scatter.src scatter.value scatter_add scatter_reduce.two masked_fill.Tensor
    index.Tensor index_add index_copy index_put index_select embedding_dense_backward
    select_backward slice_backward diagonal diagonal_backward diag_embed trace tril triu
    flip rot90 repeat unfold im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle
    constant_pad_nd reflection_pad1d reflection_pad1d_backward reflection_pad2d reflection_pad2d_backward
    replication_pad1d replication_pad1d_backward replication_pad2d replication_pad2d_backward
    native_layer_norm native_layer_norm_backward
    _prelu_kernel _prelu_kernel_backward glu glu_backward log_sigmoid_forward
    binary_cross_entropy binary_cross_entropy_backward mse_loss huber_loss smooth_l1_loss
    _cdist_forward _euclidean_dist
    avg_pool3d avg_pool3d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward
    max_pool3d_with_indices max_pool3d_with_indices_backward
    upsample_nearest1d upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward
    upsample_nearest3d upsample_nearest3d_backward upsample_linear1d upsample_linear1d_backward
    upsample_bilinear2d upsample_bilinear2d_backward upsample_bicubic2d upsample_bicubic2d_backward
    upsample_trilinear3d upsample_trilinear3d_backward grid_sampler_2d grid_sampler_2d_backward
""")
"""These are stacked by torch's own batching rules."""
