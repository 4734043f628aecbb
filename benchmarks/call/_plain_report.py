"""A report in plain json, NumPy and matplotlib: ``python _plain_report.py RUNS OUTPUT tables|all``."""

import base64
import csv
import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

TEST = 'after_aggregation_test'
AXES = {'rounds': 'Round', 'bytes': 'Traffic (MB)', 'time': 'Simulated time (s)'}
Cells = dict[tuple[float, float], list[dict]]


def read(root: Path) -> Cells:
    cells = defaultdict(list)
    for file in sorted(root.rglob('config.json')):
        config, run = json.loads(file.read_text())['config'], defaultdict(list)
        for row in map(json.loads, file.with_name('metrics.jsonl').read_text().splitlines()):
            values = row.get('values')
            if row.get('prefix') == 'train':
                run['bytes'].append(values['trans_cost(MB)'] + values['download(MB)'])
                run['time'].append(values['simulated_time(s)'])
            elif row.get('prefix') == TEST:
                run['steps'].append(row['step'])
                run['acc'].append(100 * values['test_acc'])
                run['worst'] = 100 * values['test_acc_worst_tenth']
            elif row.get('clients') == TEST:
                run['clients'] = values['test_acc']
        steps = np.array(run['steps'])
        run.update(rounds=steps + 1, bytes=np.cumsum(run['bytes'])[steps], time=np.array(run['time'])[steps])
        cells[config['learn']['optimizer']['lr'], config['data']['sample_method']['alpha']].append(run)
    return cells


def tables(cells: Cells, methods: list[float], settings: list[float], out: Path) -> str:
    rows = []
    for score in (lambda run: run['acc'][-1], lambda run: run['worst']):
        rows.append(['Method', *map(str, settings)])
        for method in methods:
            values = [[score(run) for run in cells[method, setting]] for setting in settings]
            rows.append([str(method), *(f'{np.mean(x):.2f} ± {np.std(x, ddof=1):.2f} ({len(x)})' for x in values)])
    (out / 'table.md').write_text('\n'.join(f'| {" | ".join(row)} |' for row in rows))
    (out / 'table.tex').write_text('\n'.join(' & '.join(row) + r' \\' for row in rows))
    with (out / 'table.csv').open('w') as file:
        csv.writer(file).writerows(rows)
    print('\n'.join('  '.join(row) for row in rows))
    return '<table>' + ''.join(f'<tr><td>{"<td>".join(row)}' for row in rows) + '</table>'


def figure(kind: str, cells: Cells, methods: list[float], settings: list[float], out: Path) -> str:
    from matplotlib.figure import Figure

    across = min(len(settings), 4)
    down, width = -(-len(settings) // across), 1.8 + 2.45 * across
    height = (0.3 * len(methods) + 0.85) * down if kind == 'clients' else 2.5 * down + 0.4
    sheet = Figure((width, height), dpi=min(200, 1800 / width), layout='constrained')
    for place, setting in enumerate(settings):
        axes = sheet.add_subplot(down, across, place + 1, title=f'alpha={setting}')
        for row, method in enumerate(methods):
            runs = cells[method, setting]
            if kind == 'clients':
                values = 100 * np.sort(np.concatenate([run['clients'] for run in runs]))
                axes.boxplot(values, positions=[row], orientation='horizontal', whis=(5, 95), showfliers=False)
                dots = values[:: -(-len(values) // 150)]
                axes.plot(dots, row + np.random.uniform(-0.25, 0.25, len(dots)), '.')
            else:
                x, y = np.mean([run[kind] for run in runs], 0), np.array([run['acc'] for run in runs])
                axes.plot(x, y.mean(0), marker='o', markevery=max(1, len(x) // 6), label=str(method))
                axes.fill_between(x, y.mean(0) - y.std(0, ddof=1), y.mean(0) + y.std(0, ddof=1), alpha=0.14)
        axes.set_xlabel(AXES.get(kind, "A client's accuracy"))
        axes.grid()
    if kind != 'clients':
        sheet.legend(*axes.get_legend_handles_labels(), loc='outside lower center', ncols=5)
    for suffix in ('png', 'pdf'):
        sheet.savefig(out / f'{kind}.{suffix}')
    return f'<img src="data:image/png;base64,{base64.b64encode((out / f"{kind}.png").read_bytes()).decode()}">'


if __name__ == '__main__':
    cells, out = read(Path(sys.argv[1])), Path(sys.argv[2])
    out.mkdir(exist_ok=True)
    methods, settings = (sorted(set(values)) for values in zip(*cells, strict=True))
    table = tables(cells, methods, settings, out)
    if sys.argv[3] == 'all':
        pictures = [figure(kind, cells, methods, settings, out) for kind in (*AXES, 'clients')]
        (out / 'report.html').write_text(table + ''.join(pictures))
