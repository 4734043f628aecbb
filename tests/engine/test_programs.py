"""Generated programs give the plain engine's results, however they are run."""

import collections

from programs.comparison import compare
from programs.source import source_of

from fling.engine.python.snapshot import Snapshot


def test_generated_programs_match_the_plain_engine():
    verdicts = {seed: compare(source_of(seed)) for seed in [*range(39), 123]}
    assert {seed: verdict.failure for seed, verdict in verdicts.items() if verdict.failure} == {}
    routes = collections.Counter(verdict.route for verdict in verdicts.values())
    assert routes['stacked'] >= 16 and routes['eager'] >= 4 and routes['in order'] >= 4 and routes['kernels'] >= 1
    assert routes['demoted'] == 0 and routes['raised'] <= 1
    assert sum(verdict.ill_conditioned for verdict in verdicts.values()) <= 2


def test_generated_programs_match_it_from_tapes_too():
    verdicts = {seed: compare(source_of(seed), taped=True) for seed in range(18, 26)}
    assert {seed: verdict.failure for seed, verdict in verdicts.items() if verdict.failure} == {}
    assert sum(verdict.route == 'taped' for verdict in verdicts.values()) >= 4


def test_generated_programs_match_it_if_only_their_calls_of_the_model_are_taped():
    seeds = [seed for seed in range(20, 45) if 'Conv2d' in source_of(seed)]
    verdicts = {seed: compare(source_of(seed), taped=True, eager=True) for seed in seeds}
    assert {seed: verdict.failure for seed, verdict in verdicts.items() if verdict.failure} == {}
    assert sum(verdict.route == 'calls' for verdict in verdicts.values()) >= 3


def test_the_comparison_notices_if_changes_to_state_go_unseen(monkeypatch):
    monkeypatch.setattr(Snapshot, 'changes', lambda self, large=True: [])
    verdicts = (compare(source_of(seed)) for seed in range(40))
    assert any(verdict.failure and verdict.route == 'stacked' for verdict in verdicts)
