import gc
import os
import tempfile

import torch

gc.set_threshold(100_000)  # by default, collections take a tenth of the tests' time
torch.set_num_threads(1)  # the tests' tensors are too small to share out

_STATE = tempfile.TemporaryDirectory(prefix='fling-state-')  # for the key that marks this user's runs
os.environ['XDG_STATE_HOME'] = _STATE.name
