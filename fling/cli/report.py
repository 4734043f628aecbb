"""Turn run folders into tables, figures and a web page."""

import argparse
import sys


def score(text: str) -> float:
    """``0.8`` or ``80%``."""
    return float(text.removesuffix('%')) / (100 if text.endswith('%') else 1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('runs', nargs='+', help='folders of runs, or folders that hold them at any depth')
    about = 'a folder for every table, figure and the page; or one .md, .tex, .csv, .html, .png, .pdf or .svg file'
    parser.add_argument('-o', '--output', action='append', default=[], metavar='PATH', help=about)
    forms = ('text', 'markdown', 'latex', 'csv')
    parser.add_argument('-f', '--format', choices=forms, default='text', help='what to print (default: text)')
    parser.add_argument(
        '-m', '--metric', help='a test metric such as acc, loss or acc_client_mean (default: the first)'
    )
    about = 'the last round (default), or the one with the best validation score'
    parser.add_argument('--select', choices=('last', 'val'), default='last', help=about)
    kinds = ('global', 'personal', 'local', 'finetuned')
    parser.add_argument('--scores', choices=kinds, help="whose scores (default: each run's main kind)")
    parser.add_argument('--target', type=score, metavar='0.8', help='also show the rounds and bytes until this score')
    parser.add_argument('--limits', type=score, nargs=2, metavar=('LOW', 'HIGH'), help='the scores that curves show')
    for option in ('rows', 'columns'):
        about = f'a config key whose values make {option}; may be repeated'
        parser.add_argument(f'--{option}', action='append', default=[], metavar='KEY', help=about)
    about = 'rename an algorithm, a row or a column, as in --name mine Ours; may be repeated'
    parser.add_argument('--name', nargs=2, action='append', default=[], metavar=('OLD', 'NEW'), help=about)
    parser.set_defaults(needs_torch=False)


def main(options: argparse.Namespace) -> None:
    from fling.analysis.report import Report
    from fling.analysis.text import printable

    chosen = {
        key: getattr(options, key) for key in ('metric', 'select', 'scores', 'target', 'limits', 'rows', 'columns')
    }
    report = Report(options.runs, names=dict(options.name), **chosen)
    print(getattr(report, options.format)().rstrip('\n'), flush=True)
    noted = 0 if options.format == 'csv' else len(report.notes)
    written = [str(file) for path in options.output for file in report.save(path)]
    for line in (*report.notes[noted:], *([f'Wrote {", ".join(written)}'] if written else [])):
        print(printable(line), file=sys.stderr)
