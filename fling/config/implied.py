"""Defaults that follow from other keys of a config."""

import math
from collections.abc import Mapping
from typing import Any

from fling.aggregation.robust import MultiKrum, TrimmedMean
from fling.config.parts import Faults
from fling.utils.errors import ConfigError
from fling.utils.options import check, signature_options
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.streams import cohort_size

RISK = 1e-3
"""The share of rounds that may draw more faulty clients than a robust rule is set for."""


def fill_implied(config: Any, given: Mapping[str, Any], client_class: type) -> None:
    """Spell them out in ``config``, so that a run records them. ``given`` is the config before its defaults."""
    derived = client_class.derived_defaults(config) if hasattr(client_class, 'derived_defaults') else {}
    config.learn.update({key: value for key, value in derived.items() if key not in given['learn']})
    if config.client.faults is not None:
        _size_robust_rule(config)


def _size_robust_rule(config: Any) -> None:
    """Raise Krum's ``f`` or the trimmed mean's ``beta``, unless it is given, to what ``client.faults`` calls for."""
    method, client = config.group.aggregation_method, config.client
    method = {'name': method} if isinstance(method, str) else dict(method)
    rule = AGGREGATOR_REGISTRY.get(method['name']) if str(method.get('name')) in AGGREGATOR_REGISTRY else None
    if not (isinstance(rule, type) and issubclass(rule, MultiKrum | TrimmedMean)):
        return
    key, spare = ('f', 3) if issubclass(rule, MultiKrum) else ('beta', 1)  # a rule needs 2 f + spare updates
    field = signature_options(rule).model_fields.get(key)
    if key in method or field is None or field.is_required():
        return
    population, cohort = client.client_num, cohort_size(client.client_num, client.sample_rate)
    faulty = round(check(Faults, client.faults, 'client.faults')['fraction'] * population)
    typical = -(-faulty * cohort // population)
    if typical and cohort < 2 * typical + spare:
        raise ConfigError(
            f'client.faults: about {typical} of the {cohort} updates of a round are faulty, and {method["name"]} needs '
            f'{2 * typical + spare} updates to withstand those; lower client.faults.fraction, have more clients take '
            f'part, or set group.aggregation_method.{key} yourself'
        )
    fewest = _fewest_updates(client, cohort)
    bad = max(typical, min(most_faulty(population, faulty, cohort), (fewest - spare) // 2))
    needed = bad if key == 'f' else min(bad / (fewest or cohort), (cohort - 1) / (2 * cohort))
    config.group.aggregation_method = method | {key: max(needed, field.default)}


def _fewest_updates(client: Any, cohort: int) -> int:
    """How many updates nearly every round gets: two standard deviations below the mean. A deadline may leave none."""
    if client.timing.get('deadline'):
        return 0
    rate = client.dropout_rate
    return max(0, math.floor(cohort * (1 - rate) - 2 * math.sqrt(cohort * rate * (1 - rate))))


def most_faulty(population: int, faulty: int, cohort: int) -> int:
    """The least number of faulty clients that a uniformly drawn cohort exceeds with a chance of at most ``RISK``."""

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    mean, tail = faulty * cohort // population, 0.0
    start = min(faulty, cohort, mean + 1 + math.ceil(4 * math.sqrt(cohort)))  # by Hoeffding, no chance lies beyond
    for count in range(start, mean, -1):
        ways = log_choose(faulty, count) + log_choose(population - faulty, cohort - count)
        tail += math.exp(ways - log_choose(population, cohort))
        if tail > RISK:
            return count
    return mean
