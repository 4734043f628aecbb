"""q-FedAvg's server side."""

from typing import Any

import torch

from fling.component.group import Gathered, ParameterServerGroup
from fling.component.group.uploads import mean_of
from fling.component.pairing import require_client
from fling.utils.options import BaseOptions
from fling.utils.registry_utils import GROUP_REGISTRY


@GROUP_REGISTRY.register('qfedavg_group')
class QFedAvgGroup(ParameterServerGroup):
    """w -= wavg(d_i) / wavg(h_i), with the powers f^q taken relative to each other. Buffers get wavg.

    The objective weighs clients by their data. Its authors get that by sampling in proportion to size; weights do the
    same for uniformly sampled clients, and also when all take part.
    """

    class Options(BaseOptions):
        by_size: bool = True
        """Whether a client weighs as much as its training data, or all weigh the same."""

    keep_uploads = True
    plain_update = False

    @classmethod
    def check(cls, args: Any) -> None:
        require_client(args, 'qfedavg')

    def combine(self, gathered: Gathered) -> None:
        uploads = gathered.uploads
        losses, dampings = (torch.stack([upload[field] for upload in uploads]) for field in ('loss', 'damping'))
        sizes = [upload.samples if self.args.learn.by_size else 1 for upload in uploads]
        shares = (self.args.learn.q * losses.clamp(min=1e-10).log() + losses.new_tensor(sizes).log()).softmax(0)
        update = mean_of(uploads, 'update', shares.tolist()) / float(shares @ dampings)
        self.apply(update, mean_of(uploads, 'buffers', sizes))
