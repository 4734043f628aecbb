"""Whether this process's torch lets any step be recorded.

It may be a release whose Python the admission does not know yet, or a library may have replaced some of its functions.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fling.dataset.batches import Loader
from fling.engine.cohort.cache import ProgramCache
from fling.engine.job import Batch, Context, Job
from fling.engine.modules import weights_of
from fling.engine.plan import Unsupported
from fling.utils.streams import seeded


def why_nothing_stacks(device: torch.device) -> str | None:
    """The refusal of a step that consists of torch's own layers alone, if even that is refused."""
    with seeded(0):
        model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(2, 2)).to(device)
    loader = Loader([(torch.ones(1, 2, 2), 0)] * 2, 2, 0, device=device, dtype=torch.get_default_dtype())
    job = Job(model, weights_of(model), loader, None, _objective, {}, 0)
    job.trainable, job.optimizer = tuple(job.weights), {'name': 'sgd', 'lr': 0.1}
    try:
        ProgramCache([job])
    except Unsupported as refusal:
        return str(refusal)
    return None


def _objective(hooks: None, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
    return F.cross_entropy(model(batch['x']), batch['y']), {}
