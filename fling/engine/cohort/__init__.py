"""The cohort engine: many clients in one stacked step.

``engine`` decides which clients are stacked together, and ``lockstep`` takes a stack through the batches that
``schedule`` serves. At each step it calls a ``program`` from the ``cache``, and then the stacked ``optimizers``.

A program is made once. One client's step is recorded as it runs (``recording``, ``recorder``, ``calls``), its ``graph``
is rewritten (``rewrite``, ``fusion``, ``chains``), and each operator gets an axis of clients (``rules``, ``images``,
``linear``). What no step changes is split off as a ``prefix``.
"""
