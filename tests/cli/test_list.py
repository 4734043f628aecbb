from pathlib import Path

import pytest
from support import python

from fling.analysis import catalog
from fling.analysis.listing import KINDS, Option, entries
from fling.cli import main
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY, REGISTRIES

OWN = '''
from fling.component.client import BaseClient
from fling.utils import BaseOptions
from fling.utils.registry_utils import CLIENT_REGISTRY

@CLIENT_REGISTRY.register('mine')
class Mine(BaseClient):
    """Mine: my idea."""

    class Options(BaseOptions):
        strength: float = 0.25

exp_args = {}
'''


def test_the_config_reference_is_current():
    page = Path(__file__).parents[2] / 'docs/config.md'
    generated = python('-X', 'utf8', '-m', 'fling', 'list', '--markdown', encoding='utf-8').stdout
    assert page.read_text(encoding='utf-8') == generated, 'run: fling list --markdown > docs/config.md'


def test_options_come_with_their_values_defaults_and_docstrings():
    found = {(kind, entry.name): entry for kind in ('algorithms', 'partitions') for entry in entries(kind)}
    assert found['algorithms', 'fedprox'].options == (Option('mu', 'float >= 0', '0.01', 'The weight of the penalty.'),)
    alpha = found['partitions', 'dirichlet'].options[0]
    assert (alpha.name, alpha.default) == ('alpha', None) and alpha.values.startswith('float > 0')
    server_side = set(GROUP_REGISTRY['scaffold_group'].Options.model_fields)
    assert server_side and server_side <= {option.name for option in found['algorithms', 'scaffold'].options}
    assert 'arXiv 1812.06127' in catalog('FedProx')
    assert 'sample_rate=1.0  [float > 0, <= 1]' in catalog('keys')


@pytest.mark.parametrize('kind', KINDS)
def test_every_kind_is_listed(kind, capsys):
    assert main(['list', kind]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:] if line[0] != ' '] == [entry.name for entry in entries(kind)] != []


def test_no_registry_is_forgotten():
    assert 'fedavg' in catalog()
    assert set(REGISTRIES) - {kind.registry for kind in KINDS.values()} == {'group', 'server'}


def test_a_files_own_algorithm_is_listed(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(CLIENT_REGISTRY, 'own', {})
    (tmp_path / 'mine.py').write_text(OWN)
    assert main(['list', 'algorithms', '-c', str(tmp_path / 'mine.py')]) == 0
    assert 'mine (yours)  Mine: my idea.\n    strength=0.25\n' in capsys.readouterr().out
    assert main(['list', 'algoritms']) == 2
    assert "did you mean 'algorithms'?" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    imported = python('-X', 'importtime', '-m', 'fling', '--help').stderr
    assert 'argparse' in imported and not any(name in imported for name in ('torch', 'numpy', 'pydantic', 'matplotlib'))
