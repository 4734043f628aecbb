"""FedCAC's server side."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.component.group import Gathered, ParameterServerGroup
from fling.component.group.uploads import mean_of
from fling.component.pairing import require_client, require_selector
from fling.utils.options import BaseOptions, Positive
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.weights import as_real

_BLOCK = 2**14  # marks of each client that are compared at once; float32 counts that far exactly


def collaborators(common: Tensor, progress: float) -> Tensor:
    """``[m, m]``: whether client i averages with j. ``common`` counts the marks that both have, in float64."""
    own, ones = torch.eye(len(common), dtype=torch.bool), common.diagonal()
    if len(common) == 1:
        return own
    overlap = 1 - (ones[:, None] + ones - 2 * common) / (2 * ones[:, None]).clamp(min=1)
    pairs = overlap[~own]
    mean = pairs.mean().clamp(pairs.min(), pairs.max())  # rounding must not move the mean of equal values
    return own | (overlap - mean >= progress * (pairs.max() - mean))


@GROUP_REGISTRY.register('fedcac_group')
class FedCACGroup(ParameterServerGroup):
    """u_i becomes the mean of i's collaborators where i has marked an entry, and the cohort's mean elsewhere.

    With O_ij = 1 - (positions where the marks differ) / (2 * marks of i), j collaborates with i in round t = 1, 2, ...
    if O_ij >= mean(O) + (t / beta) (max(O) - mean(O)). Clients outside the cohort keep their u_i.
    """

    class Options(BaseOptions):
        beta: Positive = 100
        """The round after which clients keep their critical entries to themselves."""

    keep_uploads = True
    plain_update = False

    rounds = 0

    @classmethod
    def check(cls, args: Any) -> None:
        require_client(args, 'fedcac')
        require_selector(args, 'some parameters must take part', 'all', 'contain', 'except')

    def combine(self, gathered: Gathered) -> None:
        self.rounds += 1
        uploads, mean = gathered.uploads, mean_of(gathered.uploads, 'model')
        marks = {}
        for name, tensor in mean.items():
            bits = np.unpackbits(
                np.stack([x['marks'][name].cpu().numpy() for x in uploads]), 1, as_real(tensor).numel()
            )
            marks[name] = torch.from_numpy(bits).to(tensor.device, torch.bool)
        blocks = (block.float() for x in marks.values() for block in x.split(_BLOCK, dim=1))
        common = functools.reduce(torch.add, ((block @ block.T).double() for block in blocks)).cpu()
        chosen = collaborators(common, self.rounds / self.args.learn.beta).double()
        shares = chosen / chosen.sum(1, keepdim=True)

        def blend(name: str) -> Tensor:
            rows = torch.stack([as_real(upload['model'][name]).flatten() for upload in uploads])
            rows = torch.where(marks[name], shares.to(rows) @ rows, as_real(mean[name]).flatten())
            return torch.view_as_complex(rows.unflatten(1, (-1, 2))) if mean[name].is_complex() else rows

        blended = {name: blend(name) for name in mean}
        for row, upload in enumerate(uploads):
            self.clients[upload.client_id].personal = mean.map(lambda x, rows, i: rows[i].view_as(x), blended, row)
        self.apply(mean - self.parameters, mean_of(uploads, 'buffers', [upload.samples for upload in uploads]))
