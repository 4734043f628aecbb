"""News topics, in the CSV files of Zhang, Zhao and LeCun (arXiv 1509.01626): class from 1, title, text."""

import array
import collections
import csv
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fling.dataset.download import download, reading
from fling.dataset.privacy import PublicOptions, undeclared_statistics
from fling.dataset.splits import Arrays, SplitSource
from fling.utils.errors import DataError
from fling.utils.options import PositiveInt
from fling.utils.registry_utils import DATASET_REGISTRY

_WORD = re.compile(r'\w+|[^\w\s\\]')
_PADDING, _UNKNOWN = 0, 1


@DATASET_REGISTRY.register('ag_news')
class AGNews(SplitSource):
    """English news in 4 topics, as the ids of lower-case words: 0 is padding and 1 an unknown word."""

    class Options(PublicOptions):
        max_length: Annotated[PositiveInt, Field(le=100_000)] = 128
        """Texts are cut or padded to this many words."""
        vocab_size: Annotated[PositiveInt, Field(gt=2)] = 30_000
        """The number of ids. They go to the commonest words of the training split."""

    class_names: Sequence[str] = ('World', 'Sports', 'Business', 'Sci/Tech')
    folder, sizes = 'ag_news_csv', (120_000, 7_600)
    url = 'https://raw.githubusercontent.com/mhjabreel/CharCnn_Keras/master/data/ag_news_csv/'
    checksums = {'train.csv': 'b1a00f826fdfbd249f79597b59e1dc12', 'test.csv': 'd52ea96a97a2d943681189a97654912d'}
    vocabulary: list[str]
    """The word of each id."""

    def __init__(self, cfg: Any, train: bool) -> None:
        super().__init__(cfg, train)
        self.vocab_size = len(self.vocabulary)
        self.preprocessing = {'vocabulary': hashlib.sha256(' '.join(self.vocabulary).encode()).hexdigest()[:16]}
        self.compare_size(self.sizes[not train])

    def load(self) -> Arrays:
        if self.private and not self.options['public_statistics']:
            raise undeclared_statistics('the vocabulary')
        files = []
        for name in ('train.csv', 'test.csv'):
            places = (self.path / self.folder / name, self.path / name)
            files.append(next((place for place in places if place.is_file()), None) or self._fetch(name))
        return self.cached(files, lambda: self._prepare(*files))

    def _fetch(self, name: str) -> Path:
        return download(self.url + name, self.checksums[name], self.path / self.folder)

    def _prepare(self, train: Path, test: Path) -> Arrays:
        seen: dict[str, int] = collections.defaultdict(
            itertools.count(2).__next__, {'<pad>': _PADDING, '<unk>': _UNKNOWN}
        )
        (x_train, y_train), (x_test, y_test) = self._read(train, seen), self._read(test, seen)
        counts = np.bincount(x_train.ravel(), minlength=len(seen))[2:]
        commonest = np.argsort(-counts, kind='stable')[: min(np.count_nonzero(counts), self.options['vocab_size'] - 2)]
        kept = np.concatenate([[_PADDING, _UNKNOWN], commonest + 2])
        ids = np.full(len(seen), _UNKNOWN, np.int32)
        ids[kept] = np.arange(len(kept))
        words = list(seen)
        vocabulary = np.array([words[word] for word in kept])
        return {
            'x_train': ids[x_train],
            'y_train': y_train,
            'x_test': ids[x_test],
            'y_test': y_test,
            'vocabulary': vocabulary,
        }

    def _read(self, path: Path, seen: dict[str, int]) -> tuple[np.ndarray, np.ndarray]:
        """The file's texts, with words numbered as they first appear in ``seen``, and its labels."""
        length, tokens, labels = self.options['max_length'], array.array('i'), []
        limit = csv.field_size_limit(2**27)
        try:
            with reading(path, 'fetch it again'), path.open(encoding='utf-8-sig', newline='') as file:
                reader = csv.reader(file, strict=True)
                for label, *texts in filter(None, reader):
                    if not (texts and label.isdecimal() and 1 <= int(label) <= len(self.class_names)):
                        if reader.line_num == 1 and not label.isdecimal():  # Some copies add a header.
                            continue
                        raise ValueError(
                            f'line {reader.line_num} is not a class from 1 to {len(self.class_names)} and a text'
                        )
                    text = ' '.join(texts).replace('\\n', ' ').lower()
                    ids = [seen[word[0]] for word in itertools.islice(_WORD.finditer(text), length)]
                    tokens.fromlist(ids + [_PADDING] * (length - len(ids)))
                    labels.append(int(label) - 1)
        finally:
            csv.field_size_limit(limit)
        return np.asarray(tokens).reshape(-1, length), np.array(labels, np.int64)


@DATASET_REGISTRY.register('sogou_news')
class SogouNews(AGNews):
    """Chinese news in 5 topics, written in pinyin, as ids like those of ``ag_news``."""

    class_names = ('sports', 'finance', 'entertainment', 'automobile', 'technology')
    folder, sizes = 'sogou_news_csv', (450_000, 60_000)
    url = 'https://s3.amazonaws.com/fast-ai-nlp/sogou_news_csv.tgz'

    def _fetch(self, name: str) -> Path:
        raise DataError(f'{self.path / self.folder / name}: there is no such file; unpack {self.url} in {self.path}')
