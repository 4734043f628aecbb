"""Continuing a run that fling 0.3.0 or earlier began, on the split that it began with."""

from collections.abc import Mapping
from typing import Any

SETTLING_KEYS = ('numeric_columns', 'not_missing', 'folders', 'bit_depth', 'public_test', 'public_statistics')
"""Keys of ``data`` that such a run could not have, and that may have to be given before its data is read again."""


def data_as_begun(data: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """A resolved ``data`` section, with what those releases took for granted. ``stored`` is the run's whole config."""
    method, earlier = dict(data['sample_method']), stored['data']['sample_method']
    for key in ('train_num', 'test_num'):
        if key in method and method[key] is None:
            method[key] = earlier.get(key)
    if stored['client']['val_frac'] or stored['group'].get('privacy') is not None:
        method['as_in'] = '0.3'
    depth = {'bit_depth': data.get('bit_depth') or 16} if data['dataset'] == 'image_folder' else {}
    return {**data, **depth, 'sample_method': method}
