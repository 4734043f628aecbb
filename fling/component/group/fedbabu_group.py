"""FedBABU's server side."""

from typing import Any

from fling.component.group import ParameterServerGroup
from fling.component.pairing import require_client
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.weights import Weights


@GROUP_REGISTRY.register('fedbabu_group')
class FedBABUGroup(ParameterServerGroup):
    """FedAvg's rule. Parameters that are not shared keep their initial values, so there is a whole global model."""

    @classmethod
    def check(cls, args: Any) -> None:
        require_client(args, 'fedbabu')

    def eval_weights(self) -> Weights | None:
        weights, parameters = self.broadcast.weights, self.broadcast.spec.parameters
        return weights if all(name in self.server.glob_dict or name in parameters for name in weights) else None
