"""Earlier models, going back to one, and the record of past rounds."""

import itertools
import json
import os

import pytest
from serve.kit import Clock, serving, set_up, tiny_layer

from fling import cli
from fling.serve import history, store

MOMENTUM = {'server_optimizer': 'sgd', 'server_optimizer.lr': 1, 'server_optimizer.momentum': 0.5, 'min_updates': 1}


def play(api, *uploads):
    for values in uploads:
        number = api.status()['number']
        assert api.upload(values).json()
        api.closed(number + 1)


def kept(folder):
    return {file.name: tiny_layer(file.read_bytes()) for file in folder.glob('model/earlier/round-*.zip')}


def go_back(folder, number):
    return cli.main(['serve', str(folder / 'local.properties'), '--go-back', str(number)])


@pytest.mark.parametrize('links', [True, False])
def test_the_given_model_and_the_last_ones_are_kept(tmp_path, monkeypatch, links):
    if not links:
        monkeypatch.setattr(os, 'link', lambda *_: open(tmp_path / 'no/links'))  # noqa: SIM115
    with serving(tmp_path, min_updates=1, keep_models=2) as api:
        (tmp_path / 'model/earlier/mine.zip').write_text('my own')
        play(api, [1, 1], [2, 2], [3, 3], [4, 4])
        assert api.status()['keptModels'] == [0, 2, 3]
    expected = {'round-0-step-0.zip': [13, 14], 'round-2-step-2.zip': [2, 2], 'round-3-step-3.zip': [3, 3]}
    assert kept(tmp_path) == expected and (tmp_path / 'model/earlier/mine.zip').read_text() == 'my own'
    (tmp_path / 'model/currentRound.json').unlink()  # as one does if it is damaged
    with serving(tmp_path, min_updates=1, keep_models=2) as api:
        play(api, [5, 5])
    assert kept(tmp_path) == expected | {'round-4-step-0.zip': [4, 4]}


def test_going_back_undoes_a_round_in_the_model_the_step_and_the_optimizer(tmp_path, capsys):
    with serving(tmp_path, **MOMENTUM) as api:
        play(api, [15, 18], [1000, 1000])  # After the first, u = (2, 4).
        spoilt = api.layer()
        assert go_back(tmp_path, 1) == 2 and 'in use' in capsys.readouterr().err
    with serving(tmp_path, **MOMENTUM | {'min_updates': 2}) as api:
        api.upload([999, 999])
    assert go_back(tmp_path, 7) == 2 and 'those of the rounds 0, 1' in capsys.readouterr().err
    assert go_back(tmp_path, 1) == 0 and 'updates dropped: 1' in capsys.readouterr().out
    with serving(tmp_path, **MOMENTUM) as api:
        assert (api.layer(), api.get('model').headers['fling-step'], api.status()['updates']) == ([15, 18], '1', 0)
        assert api.status()['pastRounds'][-1]['outcome'] == 'went back to the model that round 1 began with'
        play(api, [16, 18])
        assert api.layer() == [15 + 1 + 2 / 2, 18 + 0 + 4 / 2]
    (tmp_path / 'model/model.zip').write_bytes(b'damaged')
    assert go_back(tmp_path, 2) == 0  # to the same step as the open round's, with another optimizer state
    with serving(tmp_path, **MOMENTUM) as api:
        assert api.layer() == spoilt == [1001, 1002]
        play(api, spoilt)
        assert api.layer() == [1001 + 986 / 2, 1002 + 984 / 2]


def test_going_back_happens_whole_or_not_at_all(tmp_path, monkeypatch):
    outcomes, replace = set(), os.replace
    for step in itertools.count():
        folder, calls = tmp_path / str(step), itertools.count()
        with serving(folder, **MOMENTUM) as api:
            play(api, [15, 18], [15, 18])

        def failing(*paths, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(28, 'No space left on device')
            replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(store.os, 'replace', failing)
            status = go_back(folder, 1)
        with serving(folder, **MOMENTUM) as api:
            before = api.layer()
            play(api, before)
            outcomes.add((*before, *api.layer()))
        if status == 0:
            break
    assert step >= 3 and outcomes == {(16, 20, 16.5, 21), (15, 18, 16, 20)}


def test_idle_rounds_push_no_real_one_out(tmp_path, monkeypatch):
    monkeypatch.setattr(history, 'HISTORY', 2)
    clock = Clock()
    with serving(tmp_path, clock=clock, min_updates=1, time_window=10) as api:
        for _ in range(3):
            play(api, [1, 1])
            for _ in range(4):
                number = api.status()['number']
                clock.now += 1
                api.closed(number + 1)
        shown = [(past['number'], past['rounds'], past['updates']) for past in api.status()['pastRounds']]
    assert shown == [(5, 1, 1), (9, 4, 0), (10, 1, 1), (14, 4, 0)]


@pytest.mark.parametrize(('number', 'numbers'), [(3, [0, 2]), (4, [None, None])])
def test_past_rounds_of_format_1_are_numbered_if_none_is_missing(tmp_path, number, numbers):
    set_up(tmp_path)
    outcomes = ['model updated', history.IDLE, history.IDLE]
    past = [dict(modelVersion='r', startDate=0, closeDate=1, updates=0, outcome=x) for x in outcomes]
    opened = dict(modelVersion='s', startDate=1, endDate=2**50, minUpdates=2, format=1, number=number, pastRounds=past)
    (tmp_path / 'model/currentRound.json').write_text(json.dumps(opened))
    with serving(tmp_path) as api:
        assert [(x['number'], x['rounds']) for x in api.status()['pastRounds']] == [(numbers[0], 1), (numbers[1], 2)]


def test_many_refusals_of_one_kind_hide_no_other(tmp_path):
    with serving(tmp_path) as api:
        api.upload([float('nan'), 1])
        for number in range(30):
            api.upload([1, 1], modelVersion=f'old-{chr(65 + number)}')
        status = api.status()
    assert (status['refused'], [(x['status'], x['count']) for x in status['refusals']]) == (31, [(409, 30), (400, 1)])
