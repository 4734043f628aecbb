"""The cohort engine: many clients in one stacked step.

One client's step is recorded as it runs (``recording``, ``recorder``), if its Python and its operators are admitted. It
is then rewritten (``rewrite``) and turned into a ``program`` whose operators have an axis of clients (``rules``,
``images``, ``linear``, ``narrow``). ``lockstep`` replays that for a stack of clients, with stacked ``optimizers`` and
``lowrank`` weights. ``engine`` decides who is stacked with whom, and ``repertoire`` when a recording still holds.
"""

from fling.utils.lazy import exports

__getattr__ = exports(__name__, {'run': 'fling.engine.cohort.engine', 'Unsupported': 'fling.engine.oversight'})
