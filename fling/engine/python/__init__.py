"""Decides whether a step's Python may run once, for a recording, instead of at every step.

It may if it reaches only objects whose state can be copied and functions that are known to be pure, and if it leaves
that state unchanged. Every later step would then do the same, for as long as that state holds.

``bytecode`` says what a line names, ``known`` which library objects are pure, ``reach`` which objects the names lead
to, and ``snapshot`` whether those have changed. ``tracer`` applies these to a running step. ``shared`` applies them to
a whole class, to find state that passes from one client to the next.
"""
