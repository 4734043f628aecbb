"""Which edits change the digests of a user's code."""

import linecache
import sys

import pytest

from fling.config.code import Code, edits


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


def test_a_name_that_two_files_define_is_compared_file_by_file(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name, size in (('one_size', 1), ('other_size', 2), ('edited_size', 3)):
        (tmp_path / f'{name}.py').write_text(f'SIZE = {size}\ndef step(): return SIZE\n')
    one, other, edited = (__import__(name).step for name in ('one_size', 'other_size', 'edited_size'))
    both = digests([one, other])
    assert (edits(both, digests(one)), edits(both, digests(edited))) == ([], ['SIZE'])
