import io
import json
import random
import struct
import zipfile

import numpy as np
import pytest
from serve.fuzz import mutate, mutate_json, peak_bytes, survive
from serve.kit import DIALECTS, array_bytes, dl4j_entries, tiny_entries, unzip, zip_bytes

from fling.serve.archive import read_zip
from fling.serve.dl4j import Dl4jModel
from fling.serve.nd4j import read_vector, write_vector
from fling.utils.errors import ConfigError, DataError

OLDEST = (
    b'\x00\x07JAVACPP\x00\x00\x00\x08\x00\x03INT'
    + struct.pack('>8i', 2, 1, 2, 1, 1, 0, 1, 99)
    + b'\x00\x07JAVACPP\x00\x00\x00\x02\x00\x05FLOAT'
    + bytes.fromhex('3f800000c0000000')
)
PHOTO_LAYERS = [
    ('convolution', 'ConvolutionLayer', {'nin': 3, 'nout': 32, 'kernelSize': [4, 4]}),
    ('subsampling', 'SubsamplingLayer', {'kernelSize': [3, 3]}),
    ('localResponseNormalization', 'LocalResponseNormalization', {}),
    ('dense', 'DenseLayer', {'nin': 7200, 'nout': 64}),
    ('output', 'OutputLayer', {'nin': 64, 'nout': 10}),
]


def test_the_oldest_dialect_byte_for_byte():
    assert len(OLDEST) == 78
    assert read_vector(OLDEST).values.tolist() == [1.0, -2.0]
    assert write_vector(np.float32([1, -2])) == OLDEST == array_bytes([1, -2])


@pytest.mark.parametrize(
    ('mode', 'header'), [('JAVACPP', 70), ('DIRECT', 68), ('HEAP', 64), ('LONG_SHAPE', 117), ('MIXED_DATA_TYPES', 129)]
)
def test_every_dialect_type_and_rank(mode, header):
    assert len(read_vector(array_bytes([1, -2], mode)).header) == header
    assert write_vector(np.float64([1, -2]), mode) == array_bytes([1, -2], mode, 'DOUBLE')
    assert read_vector(array_bytes([0.1, -2], mode, 'DOUBLE', shape=[2])).values.tolist() == [0.1, -2]


@pytest.mark.parametrize(
    ('data', 'cause'),
    [
        (b'', 'cut short'),
        (OLDEST[:-1], 'cut short'),
        (OLDEST + b'\0', '1 stray bytes'),
        (array_bytes([1, 2], kind='HALF'), "data type is 'HALF'"),
        (array_bytes([1, 2], mode='NEWER'), "mode is 'NEWER'"),
        (array_bytes([1, 2], shape=[1, 3]), r'shape \[1, 3\] and 2 values'),
        (array_bytes([1, 2, 3, 4], shape=[2, 2]), r'shape \[2, 2\]'),
        (array_bytes([1, 2], shape=[1, 1, 2]), 'not a vector'),
        (OLDEST.replace(b'\0\0\0\x02\0\x05', b'\xff\xff\xff\xff\0\x05'), 'cut short'),
    ],
)
def test_a_bad_array_is_refused_with_its_cause(data, cause):
    with pytest.raises(DataError, match=cause):
        read_vector(data)


@pytest.mark.parametrize(('mode', 'upload_size'), [('JAVACPP', 1_843_526), ('LONG_SHAPE', 1_843_573)])
def test_the_apps_network_has_only_its_hidden_layer_replaced(mode, upload_size):
    layers = [
        {key: fields} if mode == 'JAVACPP' else {'@class': f'org.deeplearning4j.nn.conf.layers.{name}', **fields}
        for key, name, fields in PHOTO_LAYERS
    ]
    values = np.arange(463_082, dtype=np.float32)
    entries = dl4j_entries(layers, values, mode)
    model = Dl4jModel(entries, 3)
    upload = array_bytes(np.full(460_864, -1), mode)
    assert len(upload) == upload_size
    values[1_568:462_432] = -1
    assert unzip(model.with_shared(model.decode(upload)).archive()) == dl4j_entries(layers, values, mode)


def test_a_layer_without_bias_moves_the_offsets():
    layers = [{'@class': 'a.DenseLayer', 'nin': 2, 'nout': 2, 'hasBias': bias} for bias in (False, True)]
    assert read_vector(Dl4jModel(dl4j_entries(layers, range(10)), 1).encode()).values.tolist() == [4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ('layers', 'cause'),
    [
        ([{'gravesLSTM': {'nin': 1, 'nout': 1}}], "a 'graveslstm' layer"),
        ([{'dense': {'nin': 2, 'nout': 1}}], 'describes 3 parameters, but coefficients.bin holds 2'),
        ([{'dense': {'nin': '1', 'nout': 1}}], 'positive integers'),
        ([], 'lists no layers'),
    ],
)
def test_a_network_that_cannot_be_laid_out_is_refused(layers, cause):
    with pytest.raises(DataError, match=cause):
        Dl4jModel(dl4j_entries(layers, [1, 2]), 0)


@pytest.mark.parametrize(
    ('index', 'cause'),
    [(None, 'needs this key'), (1, r'has no weights; choose from 0 \(dense\), 2'), (4, 'past the last of 4')],
)
def test_a_wrong_layer_index_is_refused(index, cause):
    with pytest.raises(ConfigError, match=cause):
        Dl4jModel(tiny_entries(), index)


@pytest.mark.parametrize(('declared', 'cause'), [(None, 'would unpack to'), (100, 'damaged')])
def test_a_zip_bomb_is_not_unpacked_whatever_size_it_declares(declared, cause):
    out = io.BytesIO()
    with zipfile.ZipFile(out, 'w', zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr('coefficients.bin', bytes(70_000_000))
        archive.infolist()[0].file_size = declared or 70_000_000

    def attempt():
        with pytest.raises(DataError, match=cause):
            read_zip(out.getvalue())

    assert peak_bytes(attempt) < 2_000_000


def test_fuzzed_arrays():
    rng = random.Random(0)
    model = Dl4jModel(tiny_entries(), 2)
    survive(model.decode, [mutate(array_bytes([1, 2], rng.choice(DIALECTS)), rng) for _ in range(6000)])


def test_fuzzed_zips():
    rng = random.Random(1)
    archive = zip_bytes(tiny_entries())
    survive(lambda data: Dl4jModel(read_zip(data), 2), [mutate(archive, rng) for _ in range(3000)])


def test_fuzzed_network_descriptions():
    rng = random.Random(2)
    entries = tiny_entries()
    texts = [json.dumps(mutate_json(json.loads(entries['configuration.json']), rng)).encode() for _ in range(1500)]
    texts += [b'[' * 100_000, b'1' * 10_000, b'\xff\xfe\x00']
    survive(lambda text: Dl4jModel(entries | {'configuration.json': text}, 2), texts)
