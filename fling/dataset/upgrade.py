"""Continuing a run that fling 0.3.0 or earlier began, on the split that it began with."""

from collections.abc import Mapping
from typing import Any

_NAMES = ('numeric_columns', 'not_missing', 'folders', 'bit_depth', 'public_test', 'public_statistics')
LATER_KEYS = frozenset({'data.sample_method.as_in', *(f'data.{name}' for name in _NAMES)})
"""Keys that such a run could not have, and that may have to be given before its data is read again."""


def keep_earlier_split(args: Any, stored: Mapping[str, Any]) -> None:
    """Spell out in the resolved ``args`` what those releases took for granted. ``stored`` is the run's config."""
    data, earlier = args['data'], stored['data']
    method = data['sample_method']
    for key in ('train_num', 'test_num'):
        if key in method and method[key] is None:
            method[key] = earlier['sample_method'].get(key)
    if stored['client']['val_frac'] or stored['group'].get('privacy') is not None:
        method['as_in'] = '0.3'
    if data['dataset'] == 'image_folder':
        data['bit_depth'] = 16
