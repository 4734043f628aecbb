"""Stacked convolutions of few channels for the CPU, and their fusion with a max-pool.

oneDNN fills its vectors with channels, so a layer with 6 of them runs at a third of its pace. Here a vector holds
several pixels' channels, and each image goes through a layer while it is in the first-level cache.
"""

from fling.engine.cohort.narrow import planar
from fling.engine.cohort.narrow.backward import convolve_backward
from fling.engine.cohort.narrow.forward import convolve, convolve_and_pool
from fling.engine.cohort.narrow.layer import Layer
from fling.engine.cohort.narrow.sparse import unpool_and_convolve

__all__ = ['Layer', 'convolve', 'convolve_and_pool', 'convolve_backward', 'planar', 'unpool_and_convolve']
