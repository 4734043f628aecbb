import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import tiny
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, list_session_groups, metadata
from tensorboard.plugins.hparams.backend_context import Context

from fling.analysis import run_sweep, who_holds_what
from fling.dataset import Partition, data_sampling, get_dataset
from fling.pipeline import generic_model_pipeline, resume
from fling.runtime.overview import PICTURE_TAG, log_overview
from fling.utils import Logger, compile_config


def logged(folder, tag):
    events = (event for file in sorted(folder.glob('*tfevents*')) for event in LegacyEventFileLoader(str(file)).Load())
    return [value for event in events for value in event.summary.value if value.tag == tag]


def test_tensorboard_gets_the_partition_and_the_hyper_parameters_once(tmp_path):
    config = tiny(tmp_path, data=dict(sample_method=dict(name='pathological', alpha=2, train_num=20)))
    resume(generic_model_pipeline(config, 5).path, {'global_eps': 3})
    (picture,) = logged(tmp_path, PICTURE_TAG)
    pixels = np.array(Image.open(io.BytesIO(picture.image.encoded_image_string)).convert('L'))
    top = len(pixels) - 26 - 260  # The cells take 260 x 260 pixels, with the scale below and the clients to the left.
    cells = pixels[top + 30 : top + 260 : 65, 39 + 13 : 39 + 260 : 26]
    assert np.array_equal(cells < 255, who_holds_what(config, 5).counts > 0) and (cells < 255).sum() == 8
    (start,) = logged(tmp_path, metadata.SESSION_START_INFO_TAG)
    assert start.metadata.plugin_data.plugin_name == metadata.PLUGIN_NAME
    values = metadata.parse_session_start_info_plugin_data(start.metadata.plugin_data.content).hparams
    assert (values['learn.optimizer.lr'].number_value, values['seed'].number_value) == (0.1, 5)
    assert (values['data.dataset'].string_value, values['model.hidden_units'].string_value) == ('digits', '[16]')
    assert values['group.include_non_param'].bool_value is True


def test_the_picture_names_clients_and_classes(tmp_path, monkeypatch):
    args, written, write = compile_config(tiny(tmp_path, client=dict(client_num=70))), [], ImageDraw.ImageDraw.text
    monkeypatch.setattr(ImageDraw.ImageDraw, 'text', lambda *x: written.append(x[2]) or write(*x))
    dataset = get_dataset(args, True)
    partition = data_sampling(dataset, args, 0)
    dataset.class_names = ['cat', '犬', 'a name that is far too long', *'defghij']
    log_overview(Logger(tmp_path), args, partition)
    assert written[:4] == ['cat', '1', 'a name .. long', 'd']
    assert {'0', '45', 'Class', 'Client (first 50 of 70)'} <= set(written)
    assert written[-1] == f'Samples: white 0, darkest {partition.label_counts(range(50)).max()}'


def hparams_tab(folder):
    """By trial, what TensorBoard's own back end answers: the hyper-parameters, and the last test accuracy."""
    runs = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    context = Context(TBContext(data_provider=MultiplexerDataProvider(runs, str(folder))))
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=[api_pb2.STATUS_UNKNOWN], slice_size=100)
    groups = list_session_groups.Handler(RequestContext(), context, '', request).run().session_groups
    assert sorted(runs.Runs()) == sorted(group.name for group in groups)
    return {
        group.name: (
            {key: x.number_value for key, x in group.hparams.items()},
            next(x.value for x in group.metric_values if x.name.tag == 'after_aggregation_test/test_acc'),
        )
        for group in groups
    }


def test_tensorboard_shows_only_the_runs_that_stand(tmp_path):
    for lr in (0.001, 0.5, 0.001):  # The third sweep brings the first one's run back.
        (run,) = run_sweep(tiny('-'), {'algorithm': ['fedprox']}, path=tmp_path, overrides={'lr': lr}).runs
        ((name, (values, score)),) = hparams_tab(tmp_path).items()
        assert (name, values['learn.optimizer.lr']) == ('config/algorithm-fedprox/seed_0', lr)
        assert score == pytest.approx(run.last())


def test_a_copy_is_not_averaged_with_its_original_and_new_hyper_parameters_replace_the_old(tmp_path):
    first = generic_model_pipeline(tiny(tmp_path / 'first'))
    longer = resume(shutil.copytree(first.path, tmp_path / 'longer'), {'global_eps': 9})
    args = compile_config(tiny(tmp_path / 'unused', learn=dict(global_eps=9)))
    log_overview(Logger(longer.path), args, data_sampling(get_dataset(args, True), args, 0))
    shown = {name: (values['learn.global_eps'], x) for name, (values, x) in hparams_tab(tmp_path).items()}
    assert shown == {'first': (2, pytest.approx(first.last())), 'longer': (9, pytest.approx(longer.last()))}


def test_a_million_clients_are_not_visited(tmp_path, monkeypatch):
    args = compile_config(tiny(tmp_path, client=dict(client_num=10**6)))
    partition, visits, visit = data_sampling(get_dataset(args, True), args, 0), [], Partition.__getitem__
    monkeypatch.setattr(Partition, '__getitem__', lambda self, i: visits.append(i) or visit(self, i))
    log_overview(Logger(tmp_path), args, partition)
    assert len(visits) == 50 and len(logged(tmp_path, PICTURE_TAG)) == 1


def test_a_users_dataset_is_not_read_for_the_picture(tmp_path):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            pytest.fail('a sample was read')

    args = compile_config(tiny(tmp_path))
    log_overview(Logger(tmp_path), args, data_sampling(Slow(), args, 0))
    assert not logged(tmp_path, PICTURE_TAG) and logged(tmp_path, metadata.SESSION_START_INFO_TAG)
