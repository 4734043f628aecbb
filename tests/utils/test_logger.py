"""The logger with torch's own writer behind it."""

import copy
import subprocess
import sys

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from fling.runtime.folder import RunFolder
from fling.runtime.private_files import TimelessLogger
from fling.utils import Logger


def events_in(folder):
    return [event for file in folder.glob('events.*') for event in LegacyEventFileLoader(str(file)).Load()]


def tags_in(folder):
    return sorted((event.step, value.tag) for event in events_in(folder) for value in event.summary.value)


def test_numbers_alone_do_not_import_the_writer(tmp_path):
    script = 'import sys; from fling.utils import Logger; Logger(".").add_scalar("a/b", 1, 2); print(*sys.modules)'
    modules = subprocess.check_output([sys.executable, '-c', script], cwd=tmp_path, text=True).split()
    assert 'torch.utils.tensorboard' not in modules and tags_in(tmp_path) == [(2, 'a/b')]


def test_the_writer_s_events_are_cut_back_to_a_checkpoint(tmp_path):
    folder, logger = RunFolder(tmp_path), Logger(tmp_path)
    logger.add_histogram('spread', torch.arange(9.0), 0)
    logger.add_scalar('loss', 1, 0)
    sizes = folder.log_sizes()
    logger.add_histogram('spread', torch.arange(9.0), 1)
    logger.add_scalar('loss', 1, 1)
    again = Logger(tmp_path)
    folder.cut_logs(sizes, spare=again.events_file)
    again.add_scalar('loss', 2, 1)
    copy.deepcopy(again).add_scalar('loss', 3, 2)
    assert tags_in(tmp_path) == [(0, 'loss'), (0, 'spread'), (1, 'loss'), (2, 'loss')]


def test_a_private_run_s_pictures_tell_no_time(tmp_path):
    logger = TimelessLogger(tmp_path, quiet=True)
    logger.add_image('picture', torch.zeros(3, 4, 4), 3)
    logger.add_scalar('loss', 1, 4)
    assert tags_in(tmp_path) == [(3, 'picture'), (4, 'loss')]
    assert len({event.wall_time for event in events_in(tmp_path)}) == len(list(tmp_path.glob('events.*'))) == 1
