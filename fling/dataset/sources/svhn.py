"""Street View House Numbers."""

import string
from typing import Any

from fling.dataset.base import ArraySource
from fling.dataset.download import download, reading
from fling.utils.registry_utils import DATASET_REGISTRY


@DATASET_REGISTRY.register('svhn')
class SVHN(ArraySource):
    """Digits cropped from photographs of house numbers, 3 x 32 x 32 (Netzer et al.)."""

    url = 'http://ufldl.stanford.edu/housenumbers/'
    checksums = {
        'train_32x32.mat': 'e26dedcc434d2e4c54c9b2d4a06d8373',
        'test_32x32.mat': 'eb5a983be6a315427106f1b164d9cef3',
    }
    class_names = tuple(string.digits)

    def __init__(self, cfg: Any, train: bool) -> None:
        from scipy.io import loadmat

        super().__init__(cfg, train)
        name = 'train_32x32.mat' if train else 'test_32x32.mat'
        path = download(self.url + name, self.checksums[name], self.path)
        with reading(path):
            content = loadmat(path)
            images, labels = content['X'].transpose(3, 2, 0, 1), content['y'].ravel() % 10  # The file calls 0 "10".
        self.hold(images, labels)
        self.compare_size(73_257 if train else 26_032)
