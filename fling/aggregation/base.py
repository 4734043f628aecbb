"""The one interface behind every way of combining clients' tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from fling.utils.weights import Weights


class Aggregator(ABC):
    """Combines named tensors: ``begin()``, ``add()`` once per client, ``finish()``.

    Results have the dtypes of the inputs. Integer and boolean tensors are counters, such as batch norm's
    ``num_batches_tracked``: they are never averaged, and the result is the largest value. A complex entry counts as two
    real ones.
    """

    tolerates_bad_values: ClassVar[bool] = False
    """Whether NaN or infinity in one input is the rule's own business, rather than a reason to stop the run."""

    @abstractmethod
    def begin(self) -> None:
        """Forget all inputs."""

    @abstractmethod
    def add(self, tensors: Mapping[str, Tensor], weight: float = 1.0) -> None:
        """Take one client's tensors, which are left unchanged."""

    @abstractmethod
    def finish(self) -> Weights:
        """The combination of everything added. With nothing added, a ``ValueError``."""
