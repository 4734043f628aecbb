"""Tasks and metrics: how a model's output becomes a loss and scores."""

from fling.utils.lazy import exports

__all__ = ['CausalLM', 'Classification', 'MultiLabel', 'Regression', 'Segmentation', 'Task']
__getattr__ = exports(__name__, dict.fromkeys(__all__, 'fling.task.tasks'))
