"""Optimizers that turn a round's aggregated update D into the change of the global model.

They are for parameters. Buffers, such as running variances, must not pass through them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fling.utils.options import Fraction, NonNegative, Positive
from fling.utils.registry_utils import SERVER_OPTIMIZER_REGISTRY
from fling.utils.weights import Weights, as_real

Momentum = Annotated[NonNegative, Field(lt=1)]
Tau = Annotated[Positive, Field(ge=1e-30, le=1e15)]
"""Within these limits it is not zero in float32, and its square is finite."""


class ServerOptimizer(ABC):
    """Turns updates into changes of the model. Its state is kept by tensor, so a round may update only some of them.

    Example:
        >>> ServerSGD(lr=0.5).step({'w': torch.ones(2)})['w']
        tensor([0.5000, 0.5000])
    """

    def __init__(self, lr: float) -> None:
        self.lr = lr
        """The server's learning rate."""
        self.moments: dict[str, Tensor] = {}
        """What ``state_dict`` gives copies of. Checkpoints hold the attributes, so all of them are public."""

    def step(self, update: Mapping[str, Tensor]) -> Weights:
        """The change to add to the global model, given D = aggregate(w_i - w). Integer tensors pass unchanged."""
        change = dict(update)
        for name, tensor in update.items():
            if tensor.dtype in (torch.float32, torch.float64):
                change[name] = self._change(name, tensor.detach())
            elif tensor.is_floating_point():
                change[name] = self._change(name, tensor.detach().float()).to(tensor.dtype)
            elif tensor.is_complex():  # as in torch's optimizers, the two parts are separate entries
                change[name] = torch.view_as_complex(self.step({name: as_real(tensor).contiguous()})[name])
        return Weights(change)

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the moments, as ``'u/<tensor>'`` and ``'v/<tensor>'``."""
        return dict(Weights(self.moments).clone())

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from what ``state_dict`` gave."""
        self.moments = dict(Weights(state).clone())

    def _moment(self, key: str, like: Tensor, start: float = 0.0) -> Tensor:
        """The optimizer's own tensor, to be changed in place."""
        moment = self.moments.get(key)
        if moment is None or moment.device != like.device:
            moment = self.moments[key] = torch.full_like(like, start) if moment is None else moment.to(like.device)
        return moment

    @abstractmethod
    def _change(self, name: str, update: Tensor) -> Tensor:
        """Advance one tensor's state and return its change, as a new tensor."""


@SERVER_OPTIMIZER_REGISTRY.register('sgd')
class ServerSGD(ServerOptimizer):
    """FedAvgM (Hsu et al., arXiv 1909.06335): u = momentum u + D, and the change is lr u.

    With ``nesterov`` it is lr (momentum u + D). The defaults are FedAvg.
    """

    def __init__(self, lr: Positive = 1.0, momentum: Momentum = 0.0, nesterov: bool = False) -> None:
        super().__init__(lr)
        self.momentum, self.nesterov = momentum, nesterov

    def _change(self, name: str, update: Tensor) -> Tensor:
        if self.momentum == 0:
            return update * self.lr
        u = self._moment(f'u/{name}', update)
        torch.add(update, u, alpha=self.momentum, out=u)
        return update.add(u, alpha=self.momentum).mul_(self.lr) if self.nesterov else u * self.lr


class AdaptiveOptimizer(ServerOptimizer):
    """Reddi et al., Adaptive Federated Optimization (arXiv 2003.00295), without bias correction.

    From u = 0 and v = tau^2: u = beta1 u + (1 - beta1) D, v follows D^2, and the change is lr u / (sqrt(v) + tau).
    """

    def __init__(self, lr: float, beta1: float, tau: float) -> None:
        super().__init__(lr)
        self.beta1, self.tau = beta1, tau

    def _change(self, name: str, update: Tensor) -> Tensor:
        u, v = self._moment(f'u/{name}', update), self._moment(f'v/{name}', update, self.tau**2)
        torch.lerp(update, u, self.beta1, out=u)
        self._follow(v, update * update)
        return (u / v.sqrt().add_(self.tau)).mul_(self.lr)

    @abstractmethod
    def _follow(self, v: Tensor, square: Tensor) -> None:
        """Advance v in place, given D^2."""


@SERVER_OPTIMIZER_REGISTRY.register('adagrad')
class ServerAdagrad(AdaptiveOptimizer):
    """FedAdagrad: v = v + D^2."""

    def __init__(self, lr: Positive = 0.1, beta1: Momentum = 0.0, tau: Tau = 1e-3) -> None:
        super().__init__(lr, beta1, tau)

    def _follow(self, v: Tensor, square: Tensor) -> None:
        v.add_(square)


@SERVER_OPTIMIZER_REGISTRY.register('adam')
class ServerAdam(AdaptiveOptimizer):
    """FedAdam: v = beta2 v + (1 - beta2) D^2."""

    def __init__(self, lr: Positive = 0.01, beta1: Momentum = 0.9, beta2: Fraction = 0.99, tau: Tau = 1e-3) -> None:
        super().__init__(lr, beta1, tau)
        self.beta2 = beta2

    def _follow(self, v: Tensor, square: Tensor) -> None:
        torch.lerp(square, v, self.beta2, out=v)


@SERVER_OPTIMIZER_REGISTRY.register('yogi')
class ServerYogi(ServerAdam):
    """FedYogi: v = v - (1 - beta2) D^2 sign(v - D^2)."""

    def _follow(self, v: Tensor, square: Tensor) -> None:
        v.addcmul_(square, (v - square).sign_(), value=self.beta2 - 1)
