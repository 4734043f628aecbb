"""The settings of the two levels of differential privacy, and what each of them refuses."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field

from fling.aggregation.accounting import Accountant
from fling.component.client import BaseClient
from fling.component.faults import fault_of
from fling.component.group import ParameterServerGroup
from fling.component.group.privacy import ClientPrivacy
from fling.utils.errors import ConfigError
from fling.utils.options import BaseOptions, Count, Fraction, NonNegative, Positive, PositiveInt, check
from fling.utils.overriding import overridden
from fling.utils.registry_utils import CLIENT_REGISTRY, is_builtin

_FREE_METHODS = ('train', 'train_step', 'preprocess_data', 'train_dataloader')


class SamplePrivacy(BaseOptions):
    clip: Positive = 1.0
    """C: the largest norm of one sample's gradient."""
    noise_multiplier: NonNegative | None = None
    """z: each sum gets Gaussian noise of standard deviation z C. It is 1 unless `epsilon` is given."""
    epsilon: Positive | None = None
    """The budget, in the place of `noise_multiplier`: z is then the least that keeps to it."""
    rounds: PositiveInt | None = None
    """The rounds that this budget must last, and beyond which the run cannot go on; by default `learn.global_eps`."""
    delta: Annotated[Positive, Field(lt=1)] | None = None
    """The delta at which epsilon is given; by default a tenth of 1 / the largest client's size, and at most 1e-5."""
    accountant: Accountant = 'rdp'
    """dp-accounting's `rdp`, or its tighter and slower `pld`."""
    seed: Count | None = None
    """Makes noise and sampling repeatable, for studies on public data. By default they come from a secret key."""


class Privacy(SamplePrivacy):
    clip: Positive = 1.0
    """C: the largest norm of one client's update; under `adaptive_clip`, that of the first round."""
    delta: Annotated[Positive, Field(lt=1)] | None = None
    """The delta at which epsilon is given; by default 1 / (10 N), and at most 1e-5."""
    adaptive_clip: dict[str, Any] | bool | None = None
    """Moves C towards a quantile of the updates' norms: `True`, or a dict of `quantile`, `lr` and `count_noise`."""
    mechanism: Literal['gaussian', 'tree'] | None = None
    """`gaussian` (the default) samples clients secretly and draws new noise each round; `tree` is DP-FTRL."""


class AdaptiveClip(BaseOptions):
    quantile: Fraction = 0.5
    """The share of the updates that are to be within C."""
    lr: NonNegative = 0.2
    """Each round multiplies C by exp(-lr (share - quantile))."""
    count_noise: NonNegative | None = None
    """The standard deviation of the noise on the number within C; by default a twentieth of the expected cohort."""


def check_privacy(config: Any, group_class: type[ParameterServerGroup]) -> None:
    """Complete ``learn.privacy`` or ``group.privacy``, and refuse what epsilon would not hold for."""
    given = [section for section in ('learn', 'group') if config[section].privacy is not None]
    if len(given) > 1:
        raise ConfigError(
            "learn.privacy: the clients' accounts would tell who took part, which group.privacy hides; leave one out"
        )
    for section in given:
        key = f'{section}.privacy'
        config[section].privacy = check(Privacy if section == 'group' else SamplePrivacy, config[section].privacy, key)
        _check_budget(config[section].privacy, config.learn.global_eps, key)
        (_check_clients if section == 'group' else _check_samples)(config, group_class)
        if config.client.val_frac or 'before_aggregation' in config.learn.test_place:
            raise ConfigError(
                f"{key}: scores on clients' own data would escape without noise; "
                "leave out client.val_frac and the test place 'before_aggregation'"
            )


def _check_budget(privacy: Any, rounds: int, key: str) -> None:
    if privacy.epsilon is None:
        if privacy.rounds is not None:
            raise ConfigError(f'{key}.rounds: these are the rounds that a budget must last; give epsilon too')
        privacy.noise_multiplier = 1.0 if privacy.noise_multiplier is None else privacy.noise_multiplier
        return
    if privacy.noise_multiplier is not None:
        raise ConfigError(f'{key}: epsilon decides noise_multiplier; set one of the two to None')
    privacy.rounds = privacy.rounds or rounds
    if rounds > privacy.rounds:
        raise ConfigError(
            f'learn.global_eps: {key}.epsilon is spent after {privacy.rounds} rounds; '
            f'start a new run with a larger {key}.rounds'
        )


def _check_clients(config: Any, group_class: type[ParameterServerGroup]) -> None:
    for name in overridden(
        group_class, ParameterServerGroup, 'sample', 'aggregate', 'close_round', 'upload_chain', 'round_strategy'
    ):
        raise ConfigError(f'group.privacy: epsilon would not hold, as {config.group.name} has its own {name}')
    privacy, clients = config.group.privacy, config.client.client_num
    privacy.delta = privacy.delta or min(1e-5, 1 / (10 * clients))
    if privacy.delta >= 1 / clients:
        raise ConfigError(f'group.privacy.delta: should be below 1 / client_num, not {privacy.delta}')
    if config.group.aggregation_method != 'avg':
        raise ConfigError("group.privacy: the noise is calibrated for a sum, so aggregation_method must be 'avg'")
    privacy.mechanism = 'tree' if privacy.mechanism == 'tree' else None  # one spelling, so that reports pool the runs
    adaptive = {} if privacy.adaptive_clip is True else privacy.adaptive_clip
    privacy.adaptive_clip = (
        None if adaptive in (None, False) else check(AdaptiveClip, adaptive, 'group.privacy.adaptive_clip')
    )
    if privacy.adaptive_clip is not None:
        if privacy.mechanism == 'tree':
            raise ConfigError(
                "group.privacy.adaptive_clip: a tree's noise is calibrated for one bound in all its rounds"
            )
        ClientPrivacy(config).upload_step(None)


def _check_samples(config: Any, group_class: type[ParameterServerGroup]) -> None:
    kind, name = CLIENT_REGISTRY.get(config.client.name), config.client.name
    if kind.personalized or group_class.personalized:
        raise ConfigError("learn.privacy: the scores of clients' own models would escape without noise")
    if config.client.faults is not None and any(map(fault_of(config).has, ('poison', 'phase'))):
        raise ConfigError(
            f"client.faults: {config.client.faults.name!r} changes its clients' batches or steps, "
            "so learn.privacy's epsilon would not hold for them"
        )
    for method in _FREE_METHODS:
        if getattr(kind, method, None) is not getattr(BaseClient, method):
            raise ConfigError(f'learn.privacy: {name} has its own {method}, which bypasses the private step; use hooks')
    if not _is_declared_safe(kind):
        condition = 'it reads them only in `objective` and `predict`, and keeps nothing of them'
        raise ConfigError(
            f'learn.privacy: {name} may read its samples outside the private step{_hint(kind, condition)}'
        )
    for method in overridden(group_class, ParameterServerGroup, 'sample', 'round_strategy'):
        if not vars(next(x for x in group_class.__mro__ if method in vars(x))).get('dp_sgd_safe'):
            raise ConfigError(
                f"learn.privacy: {config.group.name} has its own {method}, which may read clients' samples"
                + _hint(group_class, 'it does not')
            )


def _hint(kind: type, condition: str) -> str:
    return '' if is_builtin(kind) else f'; if {condition}, give its class `dp_sgd_safe = True`'


def _is_declared_safe(kind: type) -> bool:
    """Each class that adds code must say so itself, unless one that is derived from it does."""
    for base in (base for base in kind.__mro__ if base not in BaseClient.__mro__):
        members = (x for name, x in vars(base).items() if name not in ('check', 'derived_defaults', 'epochs_of_work'))
        if 'dp_sgd_safe' in vars(base):
            return bool(vars(base)['dp_sgd_safe'])
        if any(hasattr(x, '__get__') and not inspect.isgetsetdescriptor(x) for x in members):
            return False
    return True
