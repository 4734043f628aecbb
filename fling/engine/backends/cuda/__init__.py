"""The optional back end for CUDA: a recorded program's kernels are launched together, as one CUDA graph.

A graph gives the bits that its program gives without one, and is compared with it before it is used. So whether and
when a program is captured changes no result. The same holds for the random draws of a stack, which are merged.
"""

from fling.engine.backends.cuda.draws import why_no_triton
from fling.engine.backends.cuda.graphs import SWITCH, run, turned_off
from fling.engine.backends.cuda.operators import why_not_capturable

__all__ = ['SWITCH', 'run', 'turned_off', 'why_no_triton', 'why_not_capturable']
