"""Gradient clipping for step hooks."""

from fling.utils.weights import Weights


def clipped(gradient: Weights, max_norm: float | None) -> Weights:
    """``gradient``, scaled down if its norm exceeds ``max_norm``."""
    return gradient * (max_norm / gradient.norm().clamp(min=max_norm)) if max_norm else gradient
