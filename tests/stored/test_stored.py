"""Run folders of every released format open, and continue as if today's code had made them."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import curves, python, saved_weights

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


def test_a_run_with_classes_that_keep_objects_of_flings(tmp_path):
    """The figures are those that fling 0.3.0 logged in a run of four rounds."""
    here = Path(__file__).parent
    shutil.unpack_archive(here / 'own-classes-2.zip', tmp_path)
    shutil.copy(here / 'keeping.py', tmp_path)
    for rounds in (3, 4):
        python('-m', 'fling', 'resume', 'own_classes', '--trust', '-e', f'global_eps:{rounds}', cwd=tmp_path)
    run = Run(tmp_path / 'own_classes')
    assert run.metrics['server/gap'] == pytest.approx(
        {0: 0.8324681821, 1: 0.8721251143, 2: 0.8784321575, 3: 0.9175291166}
    )
    assert run.last('server/first') == pytest.approx(0.8324681821) and run.last('server/round') == 3
