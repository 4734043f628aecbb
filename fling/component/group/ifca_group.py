"""IFCA's server side."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fling.component.exchange import nbytes_of
from fling.component.group import Gathered, ParameterServerGroup
from fling.component.model_spec import initial_model
from fling.component.pairing import require_client, require_selector
from fling.engine.modules import weights_of
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, PositiveInt
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.weights import Weights


@GROUP_REGISTRY.register('ifca_group')
class IFCAGroup(ParameterServerGroup):
    """Each of k independently initialised models becomes the plain mean of the uploads that chose it, if any did.

    The clusters' sizes are logged under ``server``. If one holds everybody, try another seed. The model that most
    clients chose in the last round is the one saved as ``model.ckpt``.
    """

    class Options(BaseOptions):
        clusters: Annotated[PositiveInt, Field(le=1000)] = 2
        """k: the number of models."""

    by_samples = False
    plain_update = False

    @classmethod
    def check(cls, args: Any) -> None:
        require_client(args, 'ifca')
        require_selector(args, 'some parameters must be shared', 'all', 'contain', 'except')
        if args.learn.clusters > 1 and args.other.resume_path and not Path(args.other.resume_path).is_dir():
            raise ConfigError("other.resume_path: IFCA's models must start apart, so not from one weights file")

    def setup(self) -> None:
        others = [weights_of(initial_model(self.args, 'cluster', k)) for k in range(1, self.args.learn.clusters)]
        self.models = [model.only(self.broadcast.fed_keys) for model in (self.broadcast.spec.initial, *others)]

    def message(self) -> dict[str, Any]:
        return {'models': self.models}

    def download_bytes(self, client_ids: list[int]) -> int:
        return len(client_ids) * nbytes_of(self.models)

    def combine(self, gathered: Gathered) -> None:
        self.models = [gathered.get(f'model {k}', model) for k, model in enumerate(self.models)]
        sizes = [gathered.counts.get(f'model {k}', 0) for k in range(len(self.models))]
        self.logger.add_scalars_dict('server', {f'cluster_{k}': n for k, n in enumerate(sizes)}, self.broadcast.round)
        self.server.glob_dict = dict(self.models[sizes.index(max(sizes))])

    def eval_weights(self) -> Weights | None:
        return super().eval_weights() if len(self.models) == 1 else None
