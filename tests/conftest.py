import gc
import os
import tempfile
from collections import Counter

import torch

gc.set_threshold(100_000)  # by default, collections take a tenth of the tests' time
torch.set_num_threads(1)  # the tests' tensors are too small to share out

_STATE = tempfile.TemporaryDirectory(prefix='fling-state-')  # for the key that marks this user's runs
os.environ['XDG_STATE_HOME'] = _STATE.name

_FEW_BUT_SLOW = ('test_pretend_gpu.py', 'test_ray.py', 'test_trackers.py', 'test_without_linux.py')


def pytest_collection_modifyitems(items):
    """Long files first, so that all workers are busy to the end."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in _FEW_BUT_SLOW, -counts[item.path]))


def pytest_runtest_teardown():
    """A run that was left open keeps all objects frozen, and each later run would count them."""
    gc.unfreeze()
