"""The cohort engine: many clients in one stacked step.

One client's step is recorded as it runs (``step``, ``recorder``, ``guards``), rewritten (``rewrite``) and turned into a
``program`` whose operators have an axis of clients (``rules``, ``images``, ``linear``, ``narrow``). ``lockstep``
replays that for a stack of clients, with stacked ``optimizers`` and ``lowrank`` weights. ``engine`` decides who is
stacked with whom.
"""

from fling.engine.cohort.engine import run
from fling.engine.cohort.graph import Unsupported

__all__ = ['Unsupported', 'run']
