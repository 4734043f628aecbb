"""Run folders of every released format open, and continue as if today's code had made them."""

import zipfile
from pathlib import Path

import pytest
import torch
from support import curves, saved_weights

from fling.pipeline import Run, resume, run_config

RUNS = [
    pytest.param(archive, run.name, id=f'{archive.stem}-{run.name}')
    for archive in sorted(Path(__file__).parent.glob('runs-*.zip'))
    for run in zipfile.Path(archive).iterdir()
]


@pytest.mark.parametrize(('archive', 'name'), RUNS)
def test_two_stored_rounds_and_two_more(tmp_path, monkeypatch, archive, name):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(archive) as files:
        files.extractall()
    stored = Run(name)
    assert (stored.status, list(stored.metrics['train/lr'])) == ('finished', [0, 1])
    (fresh,) = run_config(name, overrides={'global_eps': 4, 'logging_path': 'fresh'})
    continued = resume(name, {'global_eps': 4})
    assert (continued.path / 'checkpoint/state.sqlite').read_bytes()[60:64] == b'\0\0\0\3'  # SQLite's user_version
    torch.testing.assert_close(saved_weights(continued), saved_weights(fresh), rtol=0, atol=1e-5)
    assert curves(continued)['train/train_loss'] == pytest.approx(curves(fresh)['train/train_loss'], abs=1e-5)
    torch.testing.assert_close(*(run.client_model(1).state_dict() for run in (continued, fresh)), rtol=0, atol=1e-5)
