"""The contract that every algorithm keeps, checked on tiny data."""

import contextlib
import functools
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import fling
from fling.aggregation.methods import entries_of
from fling.analysis.contract_trials import (
    BATCH_SIZE,
    EVEN,
    ROUNDS,
    STAND_IN,
    UNEVEN,
    Config,
    Result,
    Trials,
    difference,
)
from fling.config import schema
from fling.config.dicts import flatten, merge
from fling.config.overrides import with_overrides
from fling.config.resolve import resolve_config
from fling.config.upstream import over_defaults
from fling.engine.process import devices_of
from fling.launcher import Launcher, open_launcher
from fling.pipeline import get_pipeline
from fling.pipeline.asynchronous import AsynchronousSimulation
from fling.pipeline.partial import PartialSimulation
from fling.pipeline.personalized import PersonalizedSimulation
from fling.pipeline.simulation import Simulation
from fling.utils.errors import ConfigError, DivergedError, FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, GROUP_REGISTRY, MODEL_REGISTRY, is_builtin

ENGINE_TOLERANCE = 1e-9
_SIMULATIONS = {kind.pipeline: kind for kind in (PersonalizedSimulation, PartialSimulation, AsynchronousSimulation)}
_POPULATIONS = ((6, 0.5), (8, 0.75), (16, 0.75), (64, 0.75))  # the first that the algorithm accepts is used
_LONG_ROUNDS = 12
_PUBLIC_SAMPLES = 12
_LIBRARIES = tuple(str(Path(package.__file__ or '').parent) for package in (fling, torch, contextlib))
_OUTSIDE_STATE = 'Keep state on self, not on a class or in a global'


@dataclass(frozen=True)
class Finding:
    """One clause of the contract, and how the algorithm fared."""

    clause: str
    status: Literal['passed', 'failed', 'skipped']
    detail: str = ''

    def __str__(self) -> str:
        return f'{self.status:<8}{self.clause}' + (f': {self.detail}' if self.detail else '')


class Breach(Exception):
    """A clause does not hold. The text says how."""


class _Skip(Exception):
    pass


def check_algorithm(
    args: Mapping[str, Any],
    seed: int = 0,
    pipeline: str | None = None,
    workers: Launcher | None = None,
    device: str = 'cpu',
) -> list[Finding]:
    """Put the algorithm of a config through the contract; one finding for each clause and each option.

    The config's client, group, server, options and optimizer are kept; the sizes are not. Its model and dataset are
    kept if either is the user's own, or if the algorithm cannot run on a small stand-in. ``pipeline`` is the name of a
    built-in one. ``workers`` is an open launcher to use, for callers that check many algorithms. ``device`` is
    where the trials run, whatever the config says.
    """
    return list(findings(args, seed, pipeline, workers, device))


def findings(
    args: Mapping[str, Any],
    seed: int = 0,
    pipeline: str | None = None,
    workers: Launcher | None = None,
    device: str = 'cpu',
) -> Iterator[Finding]:
    """Like ``check_algorithm``, but each finding comes as soon as it is known."""
    simulation = _SIMULATIONS.get(get_pipeline(pipeline or 'generic').__name__, Simulation)
    config = merge(
        {}, resolve_config(merge(over_defaults(simulation.defaults, args), {'learn': {'device': device}}), seed)
    )
    with Trials(simulation, seed) as trials:
        if workers is None:
            spec = {'name': 'multiprocessing', 'num_proc': 2}
            workers = trials.enter_context(contextlib.closing(open_launcher(spec, devices_of(config))))
        yield from _Contract(config, trials, workers).findings()


def judge(clause: str, test: Callable[[], object], advice: str = '') -> Finding:
    """The clause has failed if ``test`` raises."""
    try:
        test()
    except _Skip as skip:
        return Finding(clause, 'skipped', str(skip))
    except Exception as error:
        return Finding(clause, 'failed', f'{_explain(error)}. {advice}'.strip())
    return Finding(clause, 'passed')


def _explain(error: Exception) -> str:
    """An error in one line, with the last place in the user's code that it passed through."""
    if isinstance(error, Breach | FlingError):
        return str(error)
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
    place = f' at {Path(frames[-1].filename).name}:{frames[-1].lineno}, in {frames[-1].name}' if frames else ''
    message = str(error).partition('\n')[0]
    return f'{type(error).__name__}{place}: {message.rstrip(".")}'


def require_same(first: Mapping[str, Any], second: Mapping[str, Any], tolerance: float = 0) -> None:
    if (what := difference(first, second, tolerance)) is not None:
        raise Breach(what)


class _Contract:
    def __init__(self, config: Config, trials: Trials, workers: Launcher) -> None:
        self.config, self.trials, self.workers = config, trials, workers
        learn: Config = {'global_eps': ROUNDS, 'local_eps': 1, 'batch_size': BATCH_SIZE, 'patience': None}
        learn |= {'engine': 'loop', 'threads': 1}
        other = {'test_freq': _LONG_ROUNDS, 'resume_path': None, 'quiet': True, 'print_config': False, 'trackers': None}
        self.subject = merge(config, {'learn': learn, 'other': other, 'client': {'val_frac': 0.0}})
        self.subject |= {'launcher': {'name': 'serial'}}
        for section in ('learn', 'group'):
            if (privacy := config[section]['privacy']) is not None:  # no two runs on secret keys have the same bits
                self.subject = merge(self.subject, {section: {'privacy': {'seed': privacy['seed'] or 0}}})
        self.subject = self._first_valid(
            *({'client': {'client_num': count, 'sample_rate': rate}} for count, rate in _POPULATIONS), {}
        )
        places = {'learn': {'test_place': ['before_aggregation', 'after_aggregation']}}
        self.subject = self._first_valid(places, {'learn': {'test_place': ['after_aggregation']}})

    def findings(self) -> Iterator[Finding]:
        conditions = list(self._conditions())
        yield from conditions
        if conditions[0].status == 'failed':
            return
        rerun = judge('the same bits on a rerun', self._rerun, f'{_OUTSIDE_STATE}, and seed your own generators.')
        yield rerun
        if rerun.status == 'failed':  # no other comparison would mean anything
            return
        yield judge('the same bits on worker processes', self._on_workers, f'{_OUTSIDE_STATE}: workers share neither.')
        yield judge('the same bits across a resume', self._resumed, f'{_OUTSIDE_STATE}: checkpoints hold neither.')
        advice = "A test must not change the group's or the server's state, nor anything that clients share."
        yield judge('evaluation changes nothing', self._tested_often, advice)
        advice = "Let step hooks depend on their arguments and the options alone, or set learn.engine='plain'."
        yield judge('the engines agree', self._engines, advice)
        for key in self._options():
            yield judge(f'{key} changes the result', functools.partial(self._matters, key), 'Use it, or remove it.')

    # Does it run? The subject of the later clauses becomes the hardest setting in which it does.

    def _conditions(self) -> Iterator[Finding]:
        own = self._with_parts(None)
        custom = not all(
            is_builtin(registry.get(name))
            for registry, name in ((MODEL_REGISTRY, own['model']['name']), (DATASET_REGISTRY, own['data']['dataset']))
        )
        hard, plain = self._with_parts(batch_norm=True), self._with_parts(batch_norm=False)
        even = {'data': {'sample_method': {'sizes': EVEN}}}
        everyone = {'client': {'sample_rate': 1.0}}
        self.subject = own if custom else hard
        uneven = partial = runs = self._runs('it runs', self.subject)
        if runs.status != 'passed':
            gentle = merge(even, everyone)
            tried = []
            for base in [own] if custom else [hard, plain, own]:
                tried.append(self._runs('it runs', merge(base, gentle)))
                if tried[-1].status == 'passed':
                    break
            else:
                yield Finding('it runs', 'failed', next((x for x in tried if x.status == 'failed'), runs).detail)
                return
            uneven = self._runs('', merge(base, everyone), 'Some clients have under one batch, or lack most classes.')
            partial = self._runs('', merge(base, even), 'A client may be tested before it has trained, or miss rounds.')
            self.subject = base if uneven.status == 'passed' else merge(base, even)
            self.subject = self.subject if partial.status == 'passed' else merge(self.subject, everyone)
            if self._runs('', self.subject).status != 'passed':  # each difficulty alone works, but not both
                partial = self._runs('', self.subject, 'It happens only with uneven clients.')
                self.subject = merge(self.subject, everyone)
        yield Finding('it runs', 'passed')
        yield Finding('uneven, tiny clients', uneven.status, uneven.detail)
        yield Finding('partial participation', partial.status, partial.detail)
        sizes = {'data': {'sample_method': self.subject['data']['sample_method']}, 'client': self.subject['client']}
        advice = 'Buffers are not parameters, and one is an integer: keep them out of arithmetic on weights.'
        norm = self._runs('batch norm', merge(hard, sizes), advice)
        if norm.status == 'failed' and self._runs('', merge(plain, sizes)).status != 'passed':
            norm = Finding(norm.clause, 'skipped', "it runs only on the config's own model and data")
        yield norm

    def _with_parts(self, batch_norm: bool | None) -> Config:
        """The subject on tiny shards: of the config's own data and model for ``None``, else of the stand-ins."""
        data, model = self.config['data'], self.config['model']
        if batch_norm is not None:
            data, heads = {'dataset': 'digits'}, {key: model[key] for key in ('fedrod_head',) if key in model}
            model = {'name': STAND_IN, 'batch_norm': batch_norm, **heads}
            if 'lora_mode' in (own := self.config['model']):  # the algorithm needs adapters
                lora = own.get('lora') or {'r': max(self.config['client']['ranks'] or [2])}
                model |= {'lora': lora | {'targets': None, 'train': None}, 'lora_mode': own['lora_mode']}
        if self.config['data'].get('public'):
            data = data | {'public': {'num': _PUBLIC_SAMPLES}}
        return self.subject | {'data': data | {'sample_method': {'name': STAND_IN, 'sizes': UNEVEN}}, 'model': model}

    def _runs(self, clause: str, config: Config, advice: str = '') -> Finding:
        def attempt() -> None:
            try:
                self.trials.result(config)
            except ConfigError as refusal:
                raise _Skip(f'refused: {refusal}') from None

        return judge(clause, attempt, advice)

    def _first_valid(self, *changes: Config, base: Config | None = None) -> Config:
        configs = [merge(base or self.subject, change) for change in changes]
        for config in configs[:-1]:
            with contextlib.suppress(ConfigError):
                resolve_config(config)
                return config
        return configs[-1]

    # Is it the same?

    def _rerun(self) -> None:
        require_same(self.trials.result(self.subject), self.trials.play(self.subject))

    def _on_workers(self) -> None:
        stacked = self._exact('cohort')
        for config in [self.subject, stacked] if self._runs('', stacked).status == 'passed' else [self.subject]:
            require_same(self.trials.result(config), self.trials.play(config, workers=self.workers))

    def _resumed(self) -> None:
        require_same(self.trials.result(self.subject), self.trials.play(self.subject, stop_after=ROUNDS // 2))

    def _tested_often(self) -> None:
        often = merge(self.subject, {'other': {'test_freq': 1}})
        require_same(self.trials.result(self.subject), self.trials.result(often))

    def _engines(self) -> None:
        try:
            stacked = self.trials.result(self._exact('cohort'))
        except ConfigError as refusal:
            raise _Skip(f'it cannot be stacked here ({refusal})') from None
        if demotion := self.trials.demotion(self._exact('cohort')):
            raise Breach(demotion)
        require_same(self.trials.result(self._exact('plain')), stacked, ENGINE_TOLERANCE)

    def _exact(self, engine: str) -> Config:
        """The subject in float64, with momentum and weight decay as far as it accepts them."""
        exact = merge(self.subject, {'learn': {'precision': 'float64', 'engine': engine, 'local_eps': 2}})
        extras = [{'momentum': 0.9, 'weight_decay': 0.01}, {'weight_decay': 0.01}, {}]
        return self._first_valid(*({'learn': {'optimizer': extra}} for extra in extras), base=exact)

    # Does each option matter?

    def _options(self) -> dict[str, Any]:
        """The algorithm's keys in ``learn`` and those of a server rule that its name implies, with their values."""
        implied = CLIENT_REGISTRY.get(self.config['client']['name']).defaults.get('group', {})
        rules = {key: self.config['group'][key] for key in implied.keys() & {'server_optimizer', 'aggregation_method'}}
        if isinstance(listed := rules.get('aggregation_method'), list):
            rules['aggregation_method'] = {entry['name']: entry for entry in entries_of(listed)}
        own = {key: x for key, x in self.config['learn'].items() if key not in schema.Learn.model_fields}
        keys = flatten({'learn': own, 'group': {key: rule for key, rule in rules.items() if isinstance(rule, dict)}})
        return {key: value for key, value in keys.items() if not key.endswith('.name')}

    def _matters(self, key: str) -> None:
        value, tried = self._options()[key], []
        for rounds, epochs in ((ROUNDS, 1), (_LONG_ROUNDS, 2)):
            base = merge(self.subject, {'learn': {'global_eps': rounds, 'local_eps': epochs}})
            for other in self._other_values(key, value):
                try:
                    changed = self._outcome(with_overrides(base, {key: other}))
                except ConfigError:
                    continue
                except DivergedError:
                    return
                if difference(self._outcome(base), changed):
                    return
                tried.append(repr(other))
        if not tried:
            raise _Skip(f'no other value than {value!r} could be found that it accepts')
        values = ', '.join(dict.fromkeys(tried))
        raise Breach(f'{values} gave the same weights and scores as {value!r}, even in {_LONG_ROUNDS} rounds')

    def _outcome(self, config: Config) -> Result:
        """Without the training log, where a term may follow an option that the training itself ignores."""
        return {name: value for name, value in self.trials.result(config).items() if not name.startswith('train/')}

    def _other_values(self, key: str, value: Any) -> list[Any]:
        if isinstance(value, bool):
            return [not value]
        if isinstance(value, str):
            owners = (
                CLIENT_REGISTRY.get(self.config['client']['name']),
                GROUP_REGISTRY.get(self.config['group']['name']),
            )
            fields = [owner.Options.model_fields.get(key.removeprefix('learn.')) for owner in owners]
            choices = [x for field in fields if field for x in typing.get_args(field.annotation)]
            return [choice for choice in choices if isinstance(choice, str) and choice != value]
        if value is None or value == 0:
            return [1, 0.1, 2]
        if isinstance(value, int):
            return [other for other in (value + 1, value - 1, 1, 0) if other != value]
        return [value * factor for factor in (0.5, 2, 0.01, 100, 1e6, 1e-4)] if isinstance(value, float) else []
