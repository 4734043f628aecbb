"""Building each model from a config and passing one batch through it, beside the same layers in plain torch."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from call import Call, case
from fling.engine.process import Runtime
from fling.model import get_model

CLASSES, SIDE, WORDS, LENGTH = 7, 24, 900, 24


def resnet(*depths: int, bottleneck: bool = False) -> nn.Module:
    from torchvision.models.resnet import BasicBlock, Bottleneck

    block, inputs = Bottleneck if bottleneck else BasicBlock, 64
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate(depths):
        for index in range(depth):
            width, stride = 64 << stage, 2 if stage and not index else 1
            outputs, shortcut = width * block.expansion, None
            if inputs != outputs:
                shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
            layers.append(block(inputs, width, stride, shortcut))
            inputs = outputs
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, CLASSES))
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode='fan_out', nonlinearity='relu')
    return model


def dense(*widths: int, dropout: bool = False) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), *[nn.Dropout(0.1)] * dropout]
    return [*layers, nn.Linear(widths[-1], CLASSES)]


def two_convolutions(first: int, second: int, *units: int) -> nn.Module:
    layers = [nn.Conv2d(3, first, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(first, second, 5), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(2), *dense(second * 9, *units))


def cnn() -> nn.Module:
    convolutions = [nn.Conv2d(3, 32, 5, padding=2), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)]
    layers = [layer for each in convolutions for layer in (each, nn.ReLU(), nn.Dropout(0.1))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *dense(32))


class Transformer(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, causal: bool) -> None:
        super().__init__()
        self.embedding, self.dropout, self.head = nn.Embedding(WORDS, width), nn.Dropout(0.1), nn.Linear(width, CLASSES)
        options = dict(activation='gelu' if causal else 'relu', batch_first=True, norm_first=causal)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, heads, hidden, **options) for _ in range(4))
        self.norm = nn.LayerNorm(width) if causal else None
        angles = torch.arange(LENGTH)[:, None] * torch.exp(torch.arange(0, width, 2) * -math.log(10_000) / width)
        self.positions = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        states, kept = self.dropout(self.embedding(x) + self.positions), x != 0
        future = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            states = layer(states, future, is_causal=True) if self.norm else layer(states, src_key_padding_mask=~kept)
        if self.norm:
            return self.head(self.norm(states[torch.arange(len(x)), kept.sum(1) - 1]))
        return self.head((states * kept[..., None]).sum(1) / kept.sum(1, keepdim=True))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 8), nn.Linear(256, CLASSES)
        self.lstm = nn.LSTM(8, 256, 2, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(x))[0][torch.arange(len(x)), (x != 0).sum(1) - 1])


def from_torchvision(name: str, *arguments: Any) -> nn.Module:
    from torchvision import models

    return getattr(models, name)(*arguments, num_classes=CLASSES)


IMAGE, FLAT, TEXT = dict(input_channel=3), dict(input_dim=3 * SIDE**2), dict(vocab_size=WORDS)
SHAPED = dict(IMAGE, input_shape=[3, SIDE, SIDE])
MODELS: dict[str, tuple[dict[str, Any], Callable[[], nn.Module]]] = {
    'logistic': (FLAT, lambda: nn.Sequential(*dense(3 * SIDE**2))),
    'mlp': (FLAT, lambda: nn.Sequential(*dense(3 * SIDE**2, 64, 128, 256, dropout=True))),
    'cnn': (IMAGE, cnn),
    'lenet': (SHAPED, lambda: two_convolutions(6, 16, 120, 84)),
    'fedavg_cnn': (SHAPED, lambda: two_convolutions(32, 64, 512)),
    **{f'resnet{2 + 2 * stages}': (IMAGE, functools.partial(resnet, *[1] * stages)) for stages in range(1, 5)},
    'resnet18': (IMAGE, lambda: resnet(2, 2, 2, 2)),
    'resnet34': (IMAGE, lambda: resnet(3, 4, 6, 3)),
    'resnet50': (IMAGE, lambda: resnet(3, 4, 6, 3, bottleneck=True)),
    'vit': (dict(SHAPED, patch_size=6), lambda: from_torchvision('VisionTransformer', SIDE, 6, 6, 3, 192, 768, 0.1)),
    'swin': (IMAGE, lambda: from_torchvision('SwinTransformer', [2, 2], 48, [2, 2, 2], [3, 6, 12], [4, 4])),
    'mobilenet_v2': (IMAGE, lambda: from_torchvision('mobilenet_v2')),
    'transformer_classifier': (TEXT, lambda: Transformer(200, 2, 200, causal=False)),
    'gpt': (TEXT, lambda: Transformer(128, 4, 512, causal=True)),
    'char_lstm': (TEXT, Recurrent),
}


def add(name: str, sizes: dict[str, Any], plain: Callable[[], nn.Module]) -> None:
    @case(f'Model `{name}`: build and forward', 'plain torch', (4, 80), 'samples')
    def prepare(size: int, folder: Path) -> tuple[Call, Call]:
        args = {'model': dict(sizes, name=name, class_number=CLASSES)}
        x = torch.randint(1, WORDS, (size, LENGTH)) if sizes is TEXT else torch.rand(size, 3, SIDE, SIDE)
        ours, theirs = (sum(p.numel() for p in model.parameters()) for model in (get_model(args), plain()))
        assert ours == theirs, f'{name} has {ours} parameters and its baseline {theirs}'
        as_in_a_task = Runtime(1).applied('cpu')
        return as_in_a_task(lambda: get_model(args)(x)), as_in_a_task(lambda: plain()(x))


for name, entry in MODELS.items():
    add(name, *entry)
