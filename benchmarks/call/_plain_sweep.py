"""FedAvg at several rates in plain torch, on a process pool: ``python _plain_sweep.py DATA.npz OUTPUT RATE...``."""

import json
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CLIENTS, ROUNDS, BATCH, HIDDEN = 12, 15, 16, 48


def run(rate: str) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
    x, y, folder = data['x_train'], data['y_train'], Path(sys.argv[2], rate)
    folder.mkdir(parents=True)
    model = nn.Sequential(nn.Linear(x.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, int(y.max()) + 1))
    shards, weights = torch.randperm(len(x)).chunk(CLIENTS), {k: v.clone() for k, v in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), float(rate))
    with (folder / 'metrics.jsonl').open('w') as log:
        for step in range(ROUNDS):
            mean = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
            for shard in shards:
                model.load_state_dict(weights)
                for batch in shard[torch.randperm(len(shard))].split(BATCH):
                    optimizer.zero_grad()
                    F.cross_entropy(model(x[batch]), y[batch]).backward()
                    optimizer.step()
                for name, tensor in model.state_dict().items():
                    mean[name].add_(tensor, alpha=len(shard) / len(x))
            model.load_state_dict(weights := mean)
            with torch.no_grad():
                accuracy = (model(data['x_test']).argmax(1) == data['y_test']).float().mean().item()
            print(json.dumps({'step': step, 'acc': accuracy}), file=log)
    torch.save(weights, folder / 'model.ckpt')
    return accuracy


if __name__ == '__main__':
    with ProcessPoolExecutor() as pool:
        print(dict(zip(sys.argv[3:], pool.map(run, sys.argv[3:]), strict=True)))
