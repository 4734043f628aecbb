import os
import tempfile

import torch

torch.set_num_threads(1)  # the tests' tensors are too small to share out

_STATE = tempfile.TemporaryDirectory(prefix='fling-state-')  # for the key that marks this user's runs
os.environ['XDG_STATE_HOME'] = _STATE.name
