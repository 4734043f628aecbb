"""Which edits change the digests of a user's code."""

import linecache
import sys

import pytest

from fling.config.code import Code


def digests(function):
    return Code({'extra': {'function': function}}).digests


def test_a_notebooks_function_is_followed_through_its_cells(monkeypatch):
    names = {'__name__': '__main__'}

    def cell(source):
        file = f'<cell {len(linecache.cache)}>'
        monkeypatch.setitem(linecache.cache, file, (len(source), None, source.splitlines(True), file))
        exec(compile(source, file, 'exec'), names)
        return digests(names['step']) if 'step' in names else None

    cell('MU = 0.5\ndef scale(g): return g * MU\n')
    first = cell('def step(g): return -scale(g)\n')
    assert cell('def step(g):\n    return -scale(g)  # again\nother = 1\n') == first
    assert [name for name, digest in cell('MU = 0.7\n').items() if digest != first[name]] == ['MU']
    assert cell('MU = 0.5\ndef scale(g): return g / MU\n')['scale'] != first['scale']


@pytest.mark.parametrize(
    ('old', 'new', 'counts'), [('used = 1', 'used = 2', True), ('pop(0)', 'pop(1)', True), ('spare = 1', '', False)]
)
def test_a_star_import_counts_by_what_is_read(tmp_path, monkeypatch, old, new, counts):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, 'dont_write_bytecode', True)
    helper = 'used = 1\nrates = [used, 3]\nrates.pop(0)\nspare = 1\n'
    (tmp_path / 'starring.py').write_text('from starred import *\ndef step(): return rates[0]\n')
    found = []
    for source in (helper, helper.replace(old, new)):
        (tmp_path / 'starred.py').write_text(source + '#' * len(found))
        found.append(digests(__import__('starring').step))
        del sys.modules['starring'], sys.modules['starred']
    assert (found[0] != found[1]) == counts
