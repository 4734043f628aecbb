"""Stacked convolutions of few channels for the CPU, and their fusion with a max-pool.

oneDNN fills its vectors with channels, so a layer with 6 of them runs at a third of its pace. Here a vector holds
pixels, or several pixels' channels, and each image goes through a layer while it is in the cache. A *winner* is the
flat index of the pixel that a max-pool chose, as in ``max_pool2d_with_indices``.
"""

from fling.engine.backends.cpu.narrow.dense import convolve_and_pool
from fling.engine.backends.cpu.narrow.layer import Layer
from fling.engine.backends.cpu.narrow.shifted import convolve, convolve_backward
from fling.engine.backends.cpu.narrow.sparse import unpool_and_convolve

__all__ = ['Layer', 'convolve', 'convolve_and_pool', 'convolve_backward', 'unpool_and_convolve']
