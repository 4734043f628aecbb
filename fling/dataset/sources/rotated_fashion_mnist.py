"""A cross-domain set that needs only Fashion-MNIST."""

import math

import numpy as np
import torch
from pydantic import field_validator

from fling.dataset.sources.mnist import FashionMNIST
from fling.dataset.splits import CommaSeparated
from fling.dataset.transforms.geometry import rotate
from fling.utils.registry_utils import DATASET_REGISTRY


@DATASET_REGISTRY.register('rotated_fashion_mnist')
class RotatedFashionMNIST(FashionMNIST):
    """Fashion-MNIST dealt into domains, each turned by its own angle. No image is in two domains."""

    class Options(FashionMNIST.Options):
        domains: CommaSeparated = '0,30,60,90'
        """Degrees anticlockwise."""

        @field_validator('domains')
        @classmethod
        def _angles(cls, domains: str) -> str:
            try:
                angles = [float(angle) for angle in domains.split(',')]
            except ValueError:
                angles = [math.nan]
            if not all(map(math.isfinite, angles)) or len(set(angles)) < len(angles):
                raise ValueError("should be different angles in degrees, such as '0,30,60'")
            return domains

    def _load(self) -> None:
        super()._load()
        self.domain_names = self.options['domains'].split(',')
        count, turned = len(self.domain_names), np.empty_like(self.inputs)
        self.domain_ids = np.arange(len(self)) % count
        for domain, angle in enumerate(np.array(self.domain_names, np.float64)[:, None]):
            turned[domain::count] = rotate(torch.from_numpy(self.inputs[domain::count].copy()), angle).numpy()
        self.hold(turned, self.targets)
