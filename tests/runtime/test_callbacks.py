"""Callbacks, and the best model."""

import pytest
from support import same_bits, saved_weights, tiny

from fling.pipeline import Callback, Run, generic_model_pipeline, personalized_model_pipeline, resume, run_config
from fling.utils.errors import ConfigError, DataError


def test_a_callback_sees_what_each_round_logs(tmp_path):
    class Watcher(Callback):
        events = []

        def on_start(self, simulation):
            self.events.append(('start', simulation.round))

        def on_round_end(self, simulation, figures):
            self.events.append((simulation.round - 1, dict(figures)))

        def on_end(self, simulation, figures):
            self.events.append(('end', {tag.partition('/')[0] for tag in figures}))

    run = personalized_model_pipeline(tiny(tmp_path, learn=dict(global_eps=3)), 0, callbacks=[Watcher()])
    curves = {tag: curve for tag, curve in run.metrics.items() if not tag.startswith('finetune/')}
    rounds = [(step, {tag: curve[step] for tag, curve in curves.items() if step in curve}) for step in range(3)]
    assert Watcher.events == [('start', 0), *rounds, ('end', {'finetune'})]


def test_a_function_stops_a_run_whose_last_round_is_then_tested(tmp_path):
    stopped = generic_model_pipeline(tiny(tmp_path / 'a', learn=dict(global_eps=9)), 0, [lambda step, _: step == 1])
    short = generic_model_pipeline(tiny(tmp_path / 'b'))
    assert stopped.status == 'finished' and same_bits(saved_weights(stopped), saved_weights(short))
    assert stopped.metrics['after_aggregation_test/test_acc'] == short.metrics['after_aggregation_test/test_acc']
    seen = []
    resume(stopped.path, {'global_eps': 4}, callbacks=[lambda step, _: seen.append(step)])
    assert seen == [2, 3]


def test_an_exception_in_a_callback_passes_through_and_the_rounds_are_kept(tmp_path):
    class Pruned(Exception):
        pass

    def prune(step, figures):
        if step == 1:
            raise Pruned

    with pytest.raises(Pruned):
        generic_model_pipeline(tiny(tmp_path / 'a', learn=dict(global_eps=9)), callbacks=[prune])
    assert same_bits(saved_weights(Run(tmp_path / 'a')), saved_weights(generic_model_pipeline(tiny(tmp_path / 'b'))))


def test_a_class_is_no_callback(tmp_path):
    with pytest.raises(ConfigError, match='callbacks: .* should be an instance'):
        generic_model_pipeline(tiny(tmp_path), callbacks=[Callback])


def test_the_best_model_is_that_of_the_best_round_also_after_a_resume(tmp_path):
    def config(name, rounds):
        learn = dict(global_eps=rounds, optimizer=dict(lr=3))
        return tiny(tmp_path / name, learn=learn, client=dict(val_frac=0.3, sample_rate=0.25), other=dict(test_freq=1))

    generic_model_pipeline(config('long', 3))
    run = resume(tmp_path / 'long', {'global_eps': 12})
    curve = run.metrics['after_aggregation_val/val_acc']
    best = max(curve, key=curve.get)
    assert best < 11
    assert same_bits(run.model('best').state_dict(), saved_weights(generic_model_pipeline(config('short', best + 1))))


def test_without_validation_there_is_no_best_model(tmp_path):
    with pytest.raises(DataError, match='client.val_frac'):
        generic_model_pipeline(tiny(tmp_path)).model('best')


def test_a_files_callback_stays_when_the_command_names_another_pipeline(tmp_path):
    call = f'generic_model_pipeline({tiny(tmp_path / "run")!r}, callbacks=lambda *_: True)'
    (tmp_path / 'stops.py').write_text(f'from fling.pipeline import run_config, generic_model_pipeline\n{call}')
    (run,) = run_config(tmp_path / 'stops.py', 'personalized', overrides={'global_eps': 3, 'finetune_eps': 1})
    assert list(run.metrics['train/lr']) == [0] and 'finetune/test_acc' in run.metrics
