"""One global model."""

from collections.abc import Mapping
from typing import Any

from fling.config.calls import catchable
from fling.pipeline.run import Run
from fling.pipeline.simulation import Simulation


@catchable
def generic_model_pipeline(args: Mapping[str, Any], seed: int | None = None) -> Run:
    """Train one global model, and score it on the common test set.

    If some tensors are private there is no such model, and each client's model is scored on its own test data.
    """
    return Simulation(args, seed).run()
