"""torch's random CUDA kernels, acted out in NumPy for the pretend GPUs: a grid of threads, and the loop that each runs.

It follows `Dropout.cu`, `DistributionTemplates.h` and cuRAND's headers. An array has one entry for each thread.
"""

import numpy as np
import torch

LOW = np.uint64(0xFFFFFFFF)
BLOCK = 256


def philox(counter, key):
    """Philox4x32-10, of four words and two."""
    (a, b, c, d), (first, second) = (np.asarray(x, np.uint64) for x in counter), key
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = right >> 32 ^ b ^ np.uint64(first), right & LOW, left >> 32 ^ d ^ np.uint64(second), left & LOW
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return [a, b, c, d]


class Grid:
    """The threads of one launch. It moves the generator on, which has a `seed` and an `offset`."""

    def __init__(self, card, generator, entries, unroll):
        per_processor = card.max_threads_per_multi_processor // BLOCK
        self.size = BLOCK * min((entries + BLOCK - 1) // BLOCK, card.multi_processor_count * per_processor)
        self.index, self.entries, self.unroll = np.arange(self.size), entries, unroll
        self.key, self.counter = (generator.seed % 2**32, generator.seed >> 32), generator.offset // 4
        generator.offset += ((entries - 1) // (self.size * unroll) + 1) * 4

    def curand4(self):
        self.counter += 1
        return philox([(self.counter - 1) % 2**32, (self.counter - 1) >> 32, self.index, 0], self.key)

    def uniform4(self):
        return [
            x.astype(np.float32) * np.float32(2.3283064e-10) + np.float32(2.3283064e-10 / 2) for x in self.curand4()
        ]

    def uniform2_double(self):
        x, y, z, w = self.curand4()
        return [
            (low ^ high << 21) * 1.1102230246251565e-16 + 1.1102230246251565e-16 / 2 for low, high in [(x, y), (z, w)]
        ]

    def strided(self, draw):
        """A thread's entries are a grid apart."""
        stores = []
        for start in range(0, self.entries, self.size * self.unroll):
            stores += [(start + self.index + self.size * turn, numbers) for turn, numbers in enumerate(draw())]
        return self.stored(stores)

    def vectorised(self, width):
        """A thread's entries are adjacent. With a width of 2, half of each call is thrown away."""
        stores = []
        for start in range(0, self.entries, self.size * width):
            numbers = [x for _ in range((width + 3) // 4) for x in self.uniform4()]
            stores += [(start + self.index * width + lane, numbers[lane]) for lane in range(width)]
        return self.stored(stores)

    def stored(self, stores):
        out = np.zeros(self.entries, stores[0][1].dtype)
        for places, numbers in stores:
            out[places[places < self.entries]] = numbers[places < self.entries]
        return torch.from_numpy(out.astype(np.int64) if out.dtype == np.uint64 else out)


def in_memory_order(like, numbers):
    return numbers.as_strided(like.shape, torch.empty_like(like).stride())


def dropout(card, generator, x, p):
    grid, width = Grid(card, generator, x.numel(), 4), 1
    if torch.ops.aten.is_non_overlapping_and_dense(x):
        width = 16 // x.element_size()
        while x.numel() % width or x.storage_offset() % width:
            width //= 2
    numbers = in_memory_order(x, grid.vectorised(width)) if width > 1 else grid.strided(grid.uniform4).view(x.shape)
    keep = torch.tensor(1 - p, dtype=torch.float64 if x.dtype is torch.float64 else torch.float32)
    mask = torch.empty_like(x, dtype=torch.bool).copy_(numbers.to(keep.dtype) < keep)
    return torch.empty_like(x).copy_(x.to(keep.dtype) * mask * (1 / keep.double()).to(keep.dtype)), mask


def uniform_numbers(card, generator, like):
    double = like.dtype is torch.float64
    grid = Grid(card, generator, like.numel(), 2 if double else 4)
    return in_memory_order(like, grid.strided(grid.uniform2_double if double else grid.uniform4))


def uniform_(card, generator, out, low=0, high=1):
    out.copy_(uniform_numbers(card, generator, out) * (high - low) + low)
    return out.masked_fill_(out == high, low)


def bernoulli_(card, generator, out, p):
    numbers = uniform_numbers(card, generator, out)
    return out.copy_(numbers < numbers.new_tensor(p))


def random_(card, generator, out, low, high):
    grid = Grid(card, generator, out.numel(), 4)
    return out.copy_(in_memory_order(out, grid.strided(grid.curand4)) % (high - low) + low)
