import csv

import numpy as np
import pytest
from support import tiny

from fling.analysis import PartitionStatistics, who_holds_what
from fling.cli import main
from fling.config import load_config, with_overrides
from fling.pipeline import Simulation


@pytest.mark.parametrize('split', ['train', 'test'])
def test_the_table_is_what_the_clients_loaders_give(split, tmp_path, capsys):
    files = ['-o', str(tmp_path / 'a.csv'), '-o', str(tmp_path / 'a.png')]
    options = ['-s', '7', '-e', 'alpha=0.05', *files, *['--test'] * (split == 'test')]
    assert main(['partition', '-c', 'digits/fedper', *options]) == 0
    printed = [line.replace('.', '0').split() for line in capsys.readouterr().out.splitlines()[1:11]]
    changes = {'alpha': 0.05, 'other.logging_path': str(tmp_path / 'run')}
    simulation = Simulation(with_overrides(load_config('digits/fedper').args, changes), 7)
    loaders = [getattr(client, f'{split}_dataloader') for client in simulation.group.clients]
    seen = [sum(np.bincount(batch['class_id'], minlength=10) for batch in loader).tolist() for loader in loaders]
    simulation.close()
    assert [list(map(int, row)) for row in printed] == [[i, sum(row), *row] for i, row in enumerate(seen)]
    with (tmp_path / 'a.csv').open(encoding='utf-8-sig') as file:
        assert [list(map(int, row[1:])) for row in list(csv.reader(file))[1:]] == seen
    assert (tmp_path / 'a.png').read_bytes().startswith(b'\x89PNG')


def test_a_large_population_shows_its_first_clients():
    statistics = who_holds_what(tiny('unused', client=dict(client_num=10**6)), clients=3)
    assert statistics.counts.sum(1).tolist() == [20] * 3 and '... and 999,997 more clients' in repr(statistics)
    bars = statistics.plot().axes[0].containers
    assert [[bar.get_height() for bar in each] for each in bars] == statistics.counts.T.tolist()


def test_many_classes_are_summed_up_and_drawn_as_a_map():
    counts = np.zeros((2, 30), int)
    counts[0, [3, 29]], counts[1, 0] = (5, 8), 1
    statistics = PartitionStatistics(counts, tuple(f'={k}' for k in range(30)), 2, 'Summary.', '', 'Title')
    assert statistics.text().splitlines()[1].split() == ['0', '13', '2', '=29', '(8),', '=3', '(5)']
    assert np.array_equal(statistics.plot().axes[0].images[0].get_array(), counts.T)
    assert statistics.csv().startswith("client,'=0,")


def test_a_mistake_is_one_line(capsys):
    for wrong in (['-o', 'a.doc'], ['--clients', '0'], ['-e', 'alpha=-1']):
        assert main(['partition', '-c', 'digits/fedavg', *wrong]) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_counts_do_not_overwrite_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = 'age,label\n' + ''.join(f'{i % 7},{i % 2}\n' for i in range(60))
    (tmp_path / 'rows.csv').write_text(table)
    (tmp_path / 'link.csv').symlink_to('rows.csv')
    (tmp_path / 'c.json').write_text(
        '{"data": {"dataset": "table", "data_path": "rows.csv"}, "model": {"name": "mlp"}}'
    )
    for name in ('rows.csv', 'link.csv'):
        assert main(['partition', '-c', 'c.json', '-o', name]) == 2
        assert 'would overwrite the input rows.csv' in capsys.readouterr().err
    assert (tmp_path / 'rows.csv').read_text() == table
