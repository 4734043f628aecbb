"""Small images: their normalisation, their smoothness, and sheets of them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fling.analysis.text import plural, printable
from fling.model.probing import PathLike
from fling.utils.errors import ConfigError, need

Normalization = Mapping[str, Any] | None
"""The ``mean`` and ``std`` with which a model's inputs are normalised, as in a config's ``Normalize`` transform."""

MAX_PICTURES = 256
_CELL, _SIDE = (1.15, 1.3), 1.02  # inches: the room for a picture with its title, and the picture's longer side


def statistics(like: Tensor, normalization: Normalization) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation, shaped to broadcast over images ``[n, channels, height, width]``."""
    given = normalization or {'mean': 0.0, 'std': 1.0}
    if not (isinstance(given, Mapping) and {'mean', 'std'} <= given.keys()):
        raise ConfigError(f'normalization: should be dict(mean=..., std=...), not {given!r}')
    mean, std = (torch.as_tensor(given[key], dtype=like.dtype, device='cpu').view(-1, 1, 1) for key in ('mean', 'std'))
    if {len(mean), len(std)} - {1, like.shape[1]} or not (std > 0).all():
        raise ConfigError(f'normalization: give a mean and a std above 0 for {plural(like.shape[1], "channel")}')
    return mean.to(like.device), std.to(like.device)


def normalizer(like: Tensor, normalization: Normalization) -> Callable[[Tensor], Tensor]:
    """From images such as ``like`` to the model's inputs."""
    mean, std = statistics(like, normalization)
    return (lambda images: (images - mean) / std) if normalization else (lambda images: images)


def check_image_shape(shape: Sequence[int]) -> None:
    if len(shape) != 3 or min(shape) < 1:
        raise ConfigError(f'this needs images of shape [channels, height, width], not {list(shape)}')


def total_variation(images: Tensor) -> Tensor:
    """The absolute differences between neighbouring pixels, summed and divided by the number of pixels."""
    return (images.diff(dim=2).abs().sum() + images.diff(dim=3).abs().sum()) / images.numel()


@dataclass(frozen=True)
class Pictures:
    """``images [n, channels, height, width]`` in [0, 1], with a title for each."""

    images: Tensor
    titles: Sequence[str]

    def plot(self, path: PathLike | None = None, columns: int = 8) -> Any:
        """A sheet of the images, as a matplotlib figure, saved if given a path.

        Three channels are shown as colours; any other number as grey tiles, one for each channel.
        """
        if not 1 <= len(self.images) <= MAX_PICTURES:
            raise ConfigError(f'a sheet holds 1 to {MAX_PICTURES} pictures, not {len(self.images)}')
        if not (isinstance(columns, int) and columns >= 1):
            raise ConfigError(f'columns: should be a whole number above 0, not {columns!r}')
        columns = min(columns, len(self.images))
        width, height = _CELL[0] * columns, _CELL[1] * math.ceil(len(self.images) / columns)
        with need('fling.analysis.paper', 'report').drawing(width, height, path) as figure:
            figure.set_layout_engine(None)
            axes = figure.add_axes((0, 0, 1, 1))  # One for all: each would take longer to make than its picture.
            axes.set(xlim=(0, width), ylim=(height, 0))
            axes.set_axis_off()
            for place, (image, title) in enumerate(zip(self.images.detach().cpu().float(), self.titles, strict=True)):
                row, column = divmod(place, columns)
                _draw(axes, image, title, (column + 0.5) * _CELL[0], (row + 1) * _CELL[1] - _CELL[0] / 2)
        return figure


def _draw(axes: Any, image: Tensor, title: str, x: float, y: float) -> None:
    """An image in a frame around the point ``x, y``, in inches, below its title."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else _tiles(image)
    tall, wide = (_SIDE / 2 * side / max(pixels.shape[:2]) for side in pixels.shape[:2])
    left, right, bottom, top = extent = x - wide, x + wide, y + tall, y - tall
    axes.imshow(pixels.numpy(), cmap='gray', vmin=0, vmax=1, interpolation='nearest', extent=extent)
    axes.plot([left, right, right, left, left], [top, top, bottom, bottom, top], color='black', linewidth=0.6)
    axes.text(x, top - 0.05, printable(title), fontsize=8, horizontalalignment='center')


def _tiles(image: Tensor) -> Tensor:
    """The channels of ``image`` on a square grid, with transparent lines between them."""
    count, height, width = image.shape
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    cells = image.new_full((down * across, height + 1, width + 1), math.nan)
    cells[:count, :height, :width] = image
    return cells.unflatten(0, (down, across)).transpose(1, 2).reshape(down * (height + 1), -1)[:-1, :-1]
