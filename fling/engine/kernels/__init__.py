"""Faster ways to compute large layers on a CPU. They change rounding and layouts, not the mathematics."""

from fling.engine.kernels.convolution import hold_constant
from fling.engine.kernels.folding import fold_batch_norms
from fling.engine.kernels.mode import FastKernels, fast_builtin_models, in_use, suits

__all__ = ['FastKernels', 'fast_builtin_models', 'fold_batch_norms', 'hold_constant', 'in_use', 'suits']
