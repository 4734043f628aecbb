"""What ``fling run -c digits/fedavg`` does, as a plain torch script. Its arguments: the digits, the rounds."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.tensorboard import SummaryWriter

with np.load(sys.argv[1]) as file:
    inputs, test_inputs = (torch.tensor(file[name]).flatten(1) / 255 for name in ('x_train', 'x_test'))
    targets, test_targets = (torch.tensor(file[name]).long() for name in ('y_train', 'y_test'))
mixes = torch.distributions.Dirichlet(torch.full((10,), 0.5)).sample((10,))
shards = [torch.multinomial(mix[targets], 120) for mix in mixes]
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
writer = SummaryWriter('plain')

for step in range(rounds := int(sys.argv[2])):
    start = {name: x.clone() for name, x in model.state_dict().items()}
    total, losses = {name: torch.zeros_like(x) for name, x in start.items()}, []
    for shard in shards:
        model.load_state_dict(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(3):
            for rows in shard[torch.randperm(len(shard))].split(20):
                loss = functional.cross_entropy(model(inputs[rows]), targets[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        for name, x in model.state_dict().items():
            total[name] += x / len(shards)
    model.load_state_dict(total)
    writer.add_scalar('train_loss', np.mean(losses), step)
    if step % 3 == 0 or step == rounds - 1:
        with torch.no_grad():
            writer.add_scalar('test_acc', (model(test_inputs).argmax(1) == test_targets).float().mean(), step)
torch.save(model.state_dict(), 'plain/model.ckpt')
writer.close()
