"""One client's training, written by hand, for the plain loop, the pool and Flower."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from peer.problem import Problem
from peer.user_code import figures_of, moon_loss


class LocalTrainer:
    """Reuses one model, and for MOON two teachers, for all the clients of a process."""

    def __init__(self, problem: Problem, fused: bool = False) -> None:
        self.problem, self._fused = problem, fused or None
        self.model = problem.new_model()
        self.teachers = [problem.new_model().eval() for _ in range(2 if problem.workload.moon else 0)]

    def new_optimizer(self) -> torch.optim.Optimizer:
        trained = [x for x in self.model.parameters() if x.requires_grad]
        return torch.optim.SGD(trained, **self.problem.workload.sgd, fused=self._fused)  # type: ignore[arg-type]

    def train(
        self, client: int, weights: Mapping[str, Tensor], previous: Mapping[str, Tensor] | None
    ) -> dict[str, Tensor]:
        """The trained weights, valid until the next call. ``previous`` is the client's last result, for MOON."""
        workload = self.problem.workload
        self.model.load_state_dict(weights, strict=False)  # frozen tensors need not come
        if previous is not None:
            self.teachers[0].load_state_dict(weights)
            self.teachers[1].load_state_dict(previous)
        optimizer = self.new_optimizer()
        for _ in range(workload.epochs):
            for x, y in self.problem.batches(client):
                if workload.moon and previous is not None:
                    logits, loss = moon_loss(self.model, self.teachers, x, y, **workload.moon)
                else:
                    loss = F.cross_entropy(logits := self.model(x), y)
                if workload.own_step:
                    figures_of(logits, y, loss)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return self.model.state_dict()
