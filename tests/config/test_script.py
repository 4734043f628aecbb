"""Config files that import modules from their own folders."""

import sys

import pytest

from fling.config import load_config
from fling.utils.errors import ConfigError


@pytest.mark.parametrize('module', ['rates_of_study.py', 'rates_of_study/__init__.py'])
def test_a_config_never_gets_another_folder_s_module(module, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, 'path', list(sys.path))
    for folder, rate in (('first', 1), ('copy', 1), ('other', 2)):
        (tmp_path / folder / module).parent.mkdir(parents=True)
        (tmp_path / folder / module).write_text(f'RATE = {rate}')
        (tmp_path / folder / 'config.py').write_text('from rates_of_study import RATE\nexp_args = dict(extra=RATE)')
    try:
        assert [load_config(tmp_path / x / 'config.py').args for x in ('first', 'copy')] == [{'extra': 1}] * 2
        with pytest.raises(ConfigError, match='other/rates_of_study.* has imported .*first/rates_of_study'):
            load_config(tmp_path / 'other/config.py')
    finally:
        del sys.modules['rates_of_study']
