"""``pretrain PHOTOS WIDTH OUT``, ``join URL PHOTOS`` and ``predict ZIP PHOTO...`` in plain torch, for an MLP."""

import io
import sys
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import nn

SIDE, CLASSES, EPOCHS, BATCH, LR = 32, 4, 3, 20, 0.01


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3 * SIDE**2, width), nn.ReLU(), nn.Dropout(0.1))
        self.fc = nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.fc(self.layers(x.flatten(1)))


def load(archive):
    weights = safetensors.torch.load(zipfile.ZipFile(archive).read('model.safetensors'))
    model = Net(len(weights['layers.0.bias']))
    model.load_state_dict(weights)
    return model


def decode(path):
    with Image.open(path) as file:
        file.draft(None, (2 * SIDE, 2 * SIDE))
        return ImageOps.exif_transpose(file).convert('RGB').resize((SIDE, SIDE), Image.Resampling.BILINEAR)


def pixels(paths):
    return torch.from_numpy(np.stack([decode(path) for path in paths])).permute(0, 3, 1, 2).contiguous() / 255


def labelled(folder):
    paths = sorted(Path(folder).glob('*/*'))
    return pixels(paths), torch.tensor([int(path.parent.name) for path in paths])


def epoch(model, x, y):
    model.train()
    optimizer, loss_sum, correct = torch.optim.SGD(model.parameters(), LR), 0, 0
    for rows in torch.randperm(len(x)).split(BATCH):
        optimizer.zero_grad()
        logits = model(x[rows])
        loss = nn.functional.cross_entropy(logits, y[rows])
        loss.backward()
        optimizer.step()
        loss_sum, correct = loss_sum + loss.item() * len(rows), correct + (logits.argmax(1) == y[rows]).sum().item()
    return loss_sum / len(x), correct / len(x)


def pretrain(photos, width, out):
    from torch.utils.tensorboard import SummaryWriter

    model, train, (x, y) = Net(int(width)), labelled(f'{photos}/train'), labelled(f'{photos}/test')
    with SummaryWriter(out) as curves:
        for number in range(EPOCHS):
            for name, value in zip(('loss', 'accuracy'), epoch(model, *train), strict=True):
                curves.add_scalar(name, value, number)
            with torch.inference_mode():
                curves.add_scalar('test accuracy', (model.eval()(x).argmax(1) == y).float().mean(), number)
    with zipfile.ZipFile(f'{out}/model.zip', 'w') as archive:
        archive.writestr('model.safetensors', safetensors.torch.save(model.state_dict()))


def join(url, photos):
    import httpx

    with httpx.Client(base_url=f'{url}/service/federatedservice/', trust_env=False, timeout=60) as server:
        model, (x, y) = load(io.BytesIO(server.get('model').content)), labelled(photos)
        print([epoch(model, x, y) for _ in range(EPOCHS)])
        update = safetensors.torch.save(model.state_dict())
        server.post('model', data={'samples': len(x)}, files={'file': update}).raise_for_status()


def predict(archive, *paths):
    model = load(archive).eval()
    for start in range(0, len(paths), 64):
        with torch.inference_mode():
            shares, classes = model(pixels(paths[start : start + 64])).softmax(1).topk(3)
        for line in zip(paths[start:], classes.tolist(), shares.tolist(), strict=False):
            print(*line)


if __name__ == '__main__':
    {'pretrain': pretrain, 'join': join, 'predict': predict}[sys.argv[1]](*sys.argv[2:])
