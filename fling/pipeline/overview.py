"""What TensorBoard shows of a run beside its curves: who holds what, and the hyper-parameters."""

import io
import json
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from fling.config.dicts import as_json
from fling.dataset import Partition
from fling.dataset.base import reads_in_blocks
from fling.utils.logger import Logger
from fling.utils.nested import flatten

PICTURE_TAG = 'partition/clients_down_classes_across'
_MAX_CLIENTS = 50
_MAX_COLUMNS = 128
_SIDE = 240  # pixels, roughly
_WHITE_TO_BLUE = np.linspace((255, 255, 255), (8, 48, 107), 256).astype(np.uint8).tobytes()


def log_overview(logger: Logger, args: Mapping[str, Any], partition: Partition) -> None:
    """Log the config for the HParams tab, and a picture of the first clients' classes.

    There is no picture if a user's whole dataset would have to be read just to learn its labels, or under
    differential privacy, where the counts would escape without noise.
    """
    values = [_hyper_parameters(args, str(logger.path))]
    labels_known = reads_in_blocks(partition.dataset) or hasattr(partition.dataset, '_fling_labels')
    if labels_known and args['group']['privacy'] is None:
        values.append(_picture(partition.label_counts(range(min(len(partition), _MAX_CLIENTS)))))
    logger.add_summary(Summary(value=values), 0)


def _picture(counts: np.ndarray) -> Summary.Value:
    """The darker a cell, the more samples. Beyond ``_MAX_COLUMNS`` classes, neighbours share a column."""
    classes = counts.shape[1]
    counts = np.add.reduceat(counts, np.arange(0, classes, -(-classes // _MAX_COLUMNS)), axis=1)
    shades = np.ceil(255 * counts / max(counts.max(), 1)).astype(np.uint8)
    height, width = (cells * max(1, _SIDE // cells) for cells in shades.shape)
    image = Image.fromarray(shades).resize((width, height), Image.Resampling.NEAREST)
    image.putpalette(_WHITE_TO_BLUE)
    file = io.BytesIO()
    file.name = 'partition.png'  # Given a suffix rather than a format, Pillow imports just that one plug-in.
    image.save(file, compress_level=1)
    encoded = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=file.getvalue())
    return Summary.Value(tag=PICTURE_TAG, image=encoded)


def _hyper_parameters(args: Mapping[str, Any], name: str) -> Summary.Value:
    """The message of TensorBoard's ``hparams_pb``, whose module is too slow to import for every run."""
    data = HParamsPluginData()
    start = data.session_start_info
    start.group_name, start.start_time_secs = _text(name), time.time()
    for key, value in flatten(as_json(args)).items():
        if value is None or key.startswith(('launcher.', 'other.')):
            continue
        entry = start.hparams[_text(key)]
        if isinstance(value, bool):
            entry.bool_value = value
        elif isinstance(value, int | float) and abs(value) <= 2**53:
            entry.number_value = value
        else:
            entry.string_value = _text(value if isinstance(value, str) else json.dumps(value))
    plugin = SummaryMetadata.PluginData(plugin_name='hparams', content=data.SerializeToString())
    empty = TensorProto(dtype='DT_FLOAT', float_val=[0], tensor_shape={})
    return Summary.Value(tag='_hparams_/session_start_info', metadata=SummaryMetadata(plugin_data=plugin), tensor=empty)


def _text(text: str) -> str:
    """Protocol buffers take only valid Unicode, which a path need not be."""
    return text.encode(errors='backslashreplace').decode()
