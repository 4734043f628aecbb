"""Whether a feature's time grows faster than its work: whole commands at a usual size, and at ten times that.

    taskset -c 0 python benchmarks/growth.py --fashion-mnist DIR [ROW ...]

Imports take seconds at any size and would hide a fault, so the growth is that of the time without them, as Python's
``-X importtime`` counts it. The exit status is 1 if a row grows more than a fifth faster than its work. A run's other
fixed costs still hide a small fault, which ``--scale 10`` brings out by taking ten times both sizes.

Images are Fashion-MNIST's, on LeNet. Texts and tables are random, and the pretrained models are small ones with random
weights; the encoder has two layers of MiniLM's width.
"""

import argparse
import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import transformers
from jobs import timed
from peer.commits import ROOT

from fling.config.dicts import merge

sys.path.insert(0, str(ROOT / 'tests'))
import tiny_models

Config = dict[str, Any]
NOISE = 1.2
RUN = 'run -c config.json -p generic'


class Row(NamedTuple):
    unit: str
    """What there is ten times as much of."""
    usual: int
    config: Callable[[int], Config]
    """For a size. It runs in the row's folder, where it may write files."""
    work: int = 10
    """By how much the work grows. A rule that compares all pairs of updates has a hundred times as much."""
    after: str | None = None
    """A command on the finished run, to be timed in its place."""


def images(clients: int, rounds: int = 5, samples: int = 60, **sections: Any) -> Config:
    partition = dict(name='dirichlet', alpha=0.5, train_num=samples, test_num=10)
    learn = dict(global_eps=rounds, local_eps=1, batch_size=10, optimizer=dict(lr=0.02))
    data, client = dict(dataset='fashion_mnist', sample_method=partition), dict(client_num=clients)
    return merge(dict(data=data, model=dict(name='lenet'), learn=learn, client=client), sections)


def by_clients(usual: int, work: int = 10, **sections: Any) -> Row:
    return Row('clients', usual, lambda clients: images(clients, **sections), work)


def by_rounds(usual: int, clients: int = 10, **sections: Any) -> Row:
    return Row('rounds', usual, lambda rounds: images(clients, rounds, 20, **sections))


def attacked(fault: str, method: Any, work: int = 10, **sections: Any) -> Row:
    parts = dict(client=dict(faults=dict(name=fault, fraction=0.16)), group=dict(aggregation_method=method))
    return by_clients(25, work, **merge(parts, sections))


def compressed(name: str) -> Row:
    def config(weights: int) -> Config:
        return images(20, model=dict(name='mlp', hidden_units=[weights // 795]), group=dict(compression=name))

    return Row('weights', 200_000, config)


def texts(rows: int, clients: int = 8, rounds: int = 3, **sections: Any) -> Config:
    data = dict(dataset='text', data_path=tiny_models.write_texts(Path('texts.jsonl'), rows))
    model = dict(name='huggingface', path=tiny_models.tiny_bert('encoder', width=384), lora=dict(r=8))
    learn = dict(global_eps=rounds, local_steps=2, batch_size=8, optimizer=dict(name='adamw', lr=0.001))
    return merge(dict(data=data, model=model, learn=learn, client=dict(client_num=clients)), sections)


def lora(algorithm: str, ranks: list[int] | None = None) -> Row:
    return Row('clients', 8, lambda clients: texts(2000, clients, algorithm=algorithm, client=dict(ranks=ranks)))


def language_model(rows: int) -> Config:
    return texts(rows, data=dict(task='causal_lm'), model=dict(path=tiny_models.tiny_gpt2('decoder')))


def timm_model(samples: int) -> Config:
    return images(5, 2, samples, model=dict(name='timm', path=tiny_models.tiny_resnet('resnet')))


def table(rows: int, columns: int = 20, dataset: str = 'table') -> Config:
    """Numbers, a column of categories, and an owner for each hundred rows."""
    rng = np.random.default_rng(0)
    cells = {f'x{place}': rng.normal(size=rows).round(4) for place in range(columns)}
    cells |= dict(kind=rng.choice(list('abcde'), rows), label=rng.integers(3, size=rows), owner=np.arange(rows) // 100)
    content = datasets.Dataset.from_dict(cells)
    content.to_csv(path := 'rows.csv') if dataset == 'table' else content.save_to_disk(path := 'rows')
    return dict(
        data=dict(dataset=dataset, data_path=path, client_column='owner'),
        model=dict(name='logistic'),
        learn=dict(global_eps=2, local_eps=1, metrics=['acc', 'auroc']),
        client=dict(client_num=rows // 100),
    )


def partition_file(clients: int) -> Config:
    lists = np.random.default_rng(0).integers(60_000, size=(clients, 60)).tolist()
    Path('partition.json').write_text(json.dumps(lists))
    config = images(clients, client=dict(sample_rate=0.1))
    return config | dict(data=dict(dataset='fashion_mnist', sample_method=dict(name='file', path='partition.json')))


def unequal_and_private(clients: int) -> Config:
    """Each size has an epsilon of its own."""
    config = images(clients, 2, learn=dict(local_steps=2, privacy=dict(epsilon=3)))
    return config | dict(data=dict(dataset='fashion_mnist', sample_method=dict(name='quantity', alpha=1)))


PARTICIPATION = dict(sample_rate=0.1, unseen_frac=0.2, availability='random', sampler='power_of_choice')
MODELS = dict(models=[dict(name='lenet', linear_hidden_dims=[32]), dict(name='mlp', hidden_units=[32])])
PUBLIC = dict(public=dict(num=200))
ROWS = {
    **{name: lora(name) for name in ('fedit', 'ffa_lora', 'fedsa_lora', 'fedex_lora')},
    **{name: lora(name, [4, 8]) for name in ('flora', 'flexlora', 'hetlora')},
    'flora-rounds': Row('rounds', 5, lambda n: texts(200, 8, n, algorithm='flora', client=dict(sample_rate=0.5))),
    'export': Row('rounds', 2, lambda n: texts(200, 4, n, algorithm='flora'), after='export run -o adapter'),
    'text': Row('rows', 10_000, texts),
    'language-model': Row('rows', 10_000, language_model),
    'predict': Row('rows', 2000, lambda n: texts(n, rounds=1), after='predict run texts.jsonl'),
    'timm': Row('samples a client', 100, timm_model),
    'diloco': Row('steps', 50, lambda n: images(4, 2, algorithm='diloco', learn=dict(local_steps=n, warmup_steps=9))),
    'table': Row('rows', 20_000, table),
    'table-columns': Row('columns', 100, lambda columns: table(2000, columns)),
    'hub': Row('rows', 20_000, lambda rows: table(rows, dataset='hub')),
    'participation': by_clients(500, client=PARTICIPATION),
    'partition-file': Row('clients', 1000, partition_file),
    'dp_sgd': Row('samples a client', 300, lambda n: images(4, 2, n, algorithm='dp_sgd', learn=dict(batch_size=64))),
    'dp_sgd-clients': Row('clients', 20, unequal_and_private),
    'dp_sgd-rounds': by_rounds(20, 2, learn=dict(privacy=dict(epsilon=3))),
    'dp_adaptive_clip': by_clients(100, algorithm='dp_adaptive_clip'),
    'dpfedavg': by_rounds(30, 20, client=dict(sample_rate=0.5), group=dict(privacy=dict(epsilon=8))),
    'dp_ftrl': by_rounds(30, 200, client=dict(sample_rate=0.05), algorithm='dp_ftrl'),
    'alie-median': attacked('alie', 'median'),
    'ipm-clipping': attacked('ipm', ['arc', 'centered_clipping']),
    'mimic-bucketing': attacked('mimic', ['bucketing', 'geometric_median']),
    'backdoor-fltrust': attacked('backdoor', 'fltrust', data=PUBLIC),
    'min_max-krum': attacked('min_max', 'multi_krum', 100),
    'min_sum-nnm': attacked('min_sum', ['nnm', 'trimmed_mean'], 100),
    'noise-bulyan': attacked('noise', 'bulyan', 100),
    'label_flip-foolsgold': attacked('label_flip', 'foolsgold', 100),
    **{name: compressed(name) for name in ('topk', 'quantize')},
    **{name: by_clients(50, algorithm=name) for name in ('d_psgd', 'sgp', 'gradient_tracking', 'hierfavg')},
    'complete-graph': by_clients(50, 100, algorithm='d_psgd', group=dict(topology='complete')),
    'splitfed': by_clients(10, algorithm='splitfed', learn=dict(variant='v2')),
    'fedasync': Row('clients and arrivals', 50, lambda n: images(n, n, algorithm='fedasync')),
    **{name: by_clients(20, algorithm=name) for name in ('heterofl', 'fedrolex', 'federated_dropout', 'fjord')},
    **{name: by_clients(10, algorithm=name, client=MODELS) for name in ('fedgh', 'fedtgp', 'fml', 'fedkd')},
    **{name: by_clients(10, algorithm=name, client=MODELS, data=PUBLIC) for name in ('feddf', 'fedmd')},
    'ccvr': by_clients(20, algorithm='ccvr'),
}


def measure(row: Row, size: int, fashion_mnist: str) -> tuple[float, float]:
    """The command's seconds, with and without its imports."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        config = merge(row.config(size), dict(other=dict(logging_path='run', test_freq=1000)))
        config['data'].setdefault('data_path', fashion_mnist)
        Path('config.json').write_text(json.dumps(config))
        for command in filter(None, (RUN, row.after)):
            seconds, log = timed(command, ROOT, folder, '-X', 'importtime')
    return seconds, seconds - sum(map(int, re.findall(r'^import time: +(\d+)', log, re.MULTILINE))) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument('rows', nargs='*', default=ROWS, metavar='ROW', help=f'by default all: {", ".join(ROWS)}')
    parser.add_argument('--fashion-mnist', default='./data/FashionMNIST', type=os.path.abspath)
    parser.add_argument('--scale', type=int, default=1)
    options, too_fast = parser.parse_args(), []
    datasets.disable_progress_bars()
    transformers.utils.logging.disable_progress_bar()
    print('| Row | Usual size | Seconds | At ten times | Growth without imports | Of the work |')
    print('|---|---|' + '---:|' * 4)
    for name, row in {name: ROWS[name] for name in options.rows}.items():
        size = row.usual * options.scale
        (small, small_net), (large, large_net) = (measure(row, size * x, options.fashion_mnist) for x in (1, 10))
        cells = f'{size:,} {row.unit}', f'{small:.1f}', f'{large:.1f}', f'{large_net / small_net:.1f}x'
        print(f'| `{name}`', *cells, f'{row.work}x |', sep=' | ', flush=True)
        too_fast += [name] * (large_net > NOISE * row.work * small_net)
    print(f'\nFaster than their work: {", ".join(too_fast) or "none"}')
    return bool(too_fast)


if __name__ == '__main__':
    sys.exit(main())
