"""Small convolutional networks."""

from collections.abc import Sequence
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from fling.model.classifier import Activation, Classifier, activation_layers
from fling.utils.errors import ConfigError
from fling.utils.options import Count, Fraction, PositiveInt
from fling.utils.registry_utils import MODEL_REGISTRY


@MODEL_REGISTRY.register('cnn')
class CNN(Classifier):
    """Convolutions, each with the activation and dropout, then a global average pool.

    ``pool`` adds a 2x2 max-pool after every convolution but the last.
    """

    def __init__(
        self,
        input_channel: PositiveInt,
        class_number: PositiveInt,
        hidden_dims: Sequence[PositiveInt] = (32, 32, 32),
        kernel_sizes: Sequence[PositiveInt] = (5, 3, 3),
        paddings: Sequence[Count] = (2, 1, 1),
        dropout: Fraction = 0.1,
        activation: Activation = 'relu',
        pool: bool = False,
        linear_hidden_dims: Sequence[PositiveInt] = (),
    ) -> None:
        super().__init__()
        if not len(hidden_dims) == len(kernel_sizes) == len(paddings):
            raise ConfigError(
                'model: hidden_dims, kernel_sizes and paddings need one entry for each convolution, '
                f'but have {len(hidden_dims)}, {len(kernel_sizes)} and {len(paddings)}'
            )
        self.layers = nn.Sequential()
        channels = input_channel
        for index, (width, kernel, padding) in enumerate(zip(hidden_dims, kernel_sizes, paddings, strict=True)):
            conv = nn.Conv2d(channels, width, kernel, padding=padding)
            pooled = pool and index < len(hidden_dims) - 1
            shrink = nn.MaxPool2d(2, ceil_mode=True) if pooled else nn.Identity()
            self.layers.extend([conv, shrink, *activation_layers(activation, dropout)])
            channels = width
        self.add_head(channels, class_number, linear_hidden_dims)

    def encode(self, x: Tensor) -> Tensor:
        return self.layers(x).mean((2, 3))


class TwoConvNet(Classifier):
    """Two 5x5 convolutions, each with a 2x2 max-pool and a ReLU, then linear layers with ReLUs.

    The first linear layer is sized for ``input_shape``. Images with a side under 16 pixels would not survive the
    convolutions, so for them these are padded to keep the size.
    """

    channels: ClassVar[tuple[int, int]]
    hidden_units: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        input_channel: PositiveInt,
        class_number: PositiveInt,
        input_shape: Sequence[PositiveInt] = (28, 28),
        linear_hidden_dims: Sequence[PositiveInt] = (),
    ) -> None:
        super().__init__()
        sides = input_shape[-2:]
        if len(sides) < 2 or min(sides) < 4:
            raise ConfigError(f'model.input_shape: this model needs images of at least 4x4, not {list(input_shape)}')
        padding = 2 if min(sides) < 16 else 0
        self.conv1 = nn.Conv2d(input_channel, self.channels[0], 5, padding=padding)
        self.conv2 = nn.Conv2d(*self.channels, 5, padding=padding)
        for _ in range(2):
            sides = [(side + 2 * padding - 4) // 2 for side in sides]
        self.hidden = nn.Sequential()
        width = self.channels[1] * sides[0] * sides[1]
        for units in self.hidden_units:
            self.hidden.extend([nn.Linear(width, units), nn.ReLU()])
            width = units
        self.add_head(width, class_number, linear_hidden_dims)

    def encode(self, x: Tensor) -> Tensor:
        # ReLU and max-pooling commute, and this order leaves the ReLU a quarter of the entries.
        x = F.relu(F.max_pool2d(self.conv1(x), 2))
        x = F.relu(F.max_pool2d(self.conv2(x), 2))
        return self.hidden(x.flatten(1))


@MODEL_REGISTRY.register('lenet')
class LeNet(TwoConvNet):
    """LeNet as in NIID-Bench (arXiv 2102.02079): 6 and 16 channels, then 120 and 84 units."""

    channels = (6, 16)
    hidden_units = (120, 84)


@MODEL_REGISTRY.register('fedavg_cnn')
class FedAvgCNN(TwoConvNet):
    """The CNN of the FedAvg paper (arXiv 1602.05629), unpadded as in PFLlib: 32 and 64 channels, then 512 units."""

    channels = (32, 64)
    hidden_units = (512,)


@MODEL_REGISTRY.register('tanh_cnn')
class TanhCNN(Classifier):
    """The small CNN for DP-SGD of Tramer and Boneh (arXiv 2011.11660): two strided convolutions, then 32 units."""

    def __init__(
        self,
        input_channel: PositiveInt,
        class_number: PositiveInt,
        input_shape: Sequence[PositiveInt] = (28, 28),
        linear_hidden_dims: Sequence[PositiveInt] = (),
    ) -> None:
        super().__init__()
        sides = [((side - 4) // 2 - 4) // 2 for side in input_shape[-2:]]
        if len(sides) < 2 or min(sides) < 1:
            raise ConfigError(f'model.input_shape: this model needs images of at least 16x16, not {list(input_shape)}')
        self.conv1 = nn.Conv2d(input_channel, 16, 8, stride=2, padding=2)
        self.conv2 = nn.Conv2d(16, 32, 4, stride=2)
        self.hidden = nn.Linear(32 * sides[0] * sides[1], 32)
        self.add_head(32, class_number, linear_hidden_dims)

    def encode(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv1(x).tanh(), 2, 1)
        x = F.max_pool2d(self.conv2(x).tanh(), 2, 1)
        return self.hidden(x.flatten(1)).tanh()
