import subprocess
import sys

import fling
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY


def loaded_by(code, prefix):
    code += f'; import sys; print(*sorted(x for x in sys.modules if x.startswith({prefix!r})))'
    return subprocess.check_output([sys.executable, '-c', code], text=True).split()


def test_importing_fling_imports_no_torch():
    assert loaded_by('import fling; fling.CLIENT_REGISTRY', 'torch') == []


def test_naming_an_algorithm_imports_only_its_file():
    code = "from fling import compile_config as c; c(dict(algorithm='scaffold', data=dict(dataset='digits'), "
    code += "model=dict(name='mlp')))"
    assert loaded_by(code, 'fling.algorithms.') == ['fling.algorithms.common', 'fling.algorithms.scaffold']


def test_every_exported_name_exists():
    assert [name for name in fling.__all__ if not hasattr(fling, name)] == []


def test_classes_are_found_in_both_packages():
    from fling import algorithms
    from fling.component import client, group

    assert algorithms.KrumClient is client.KrumClient is CLIENT_REGISTRY['krum_client']
    assert algorithms.ScaffoldGroup is group.ScaffoldGroup is GROUP_REGISTRY['scaffold_group']


def test_no_two_classes_have_one_name():
    """Imports and checkpoints find a class by its name alone."""
    from fling import algorithms

    for registry in (CLIENT_REGISTRY, GROUP_REGISTRY):
        for kind in (registry[name] for name in registry.names() if name not in registry.own):
            assert getattr(algorithms, kind.__name__) is kind
