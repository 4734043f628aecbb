"""Callbacks: code that follows a run from round to round, and may stop it."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from fling.runtime.driver import Driver
from fling.utils.direction import higher_is_better, required_direction
from fling.utils.errors import ConfigError


class Callback:
    """Give instances to a pipeline as ``callbacks=[...]``. They run in the driver, and are no part of checkpoints.

    A plain function ``(round, figures)`` serves as an ``on_round_end``.

    Example:
        Stop at 90% accuracy::

            class GoodEnough(Callback):
                def on_round_end(self, simulation, figures):
                    return figures.get('after_aggregation_test/test_acc', 0) >= 0.9

            generic_model_pipeline(config, seed=0, callbacks=[GoodEnough()])
    """

    def on_start(self, simulation: Any) -> None:
        """Before the first round that this process plays, which is ``simulation.round``."""

    def on_round_end(self, simulation: Any, figures: Mapping[str, float]) -> bool | None:
        """After round ``simulation.round - 1``.

        Args:
            simulation: The open run.
            figures: What that round has logged, by tag, such as ``train/train_loss``. Only tested rounds have scores.

        Returns:
            True to end the run here. The round is then tested if it has not been, and the run counts as finished.
        """
        return None

    def on_end(self, simulation: Any, figures: Mapping[str, float]) -> None:
        """When the run ends in any way. ``figures`` are those logged since the last ``on_round_end``."""


class _Function(Callback):
    def __init__(self, function: Callable[[int, Mapping[str, float]], Any]) -> None:
        self._function = function

    def on_round_end(self, simulation: Any, figures: Mapping[str, float]) -> Any:
        return self._function(simulation.round - 1, figures)


def as_callback(given: Any) -> Callback:
    if isinstance(given, type) or not (isinstance(given, Callback) or callable(given)):
        raise ConfigError(f'callbacks: {given!r} should be an instance of Callback, or a function of (round, figures)')
    return given if isinstance(given, Callback) else _Function(given)


class BestModel(Callback):
    """Keeps the global model of the round with the best validation score, and counts the tests since then."""

    def on_round_end(self, simulation: Driver, figures: Mapping[str, float]) -> None:
        memo, patience = simulation.memo, simulation.args.learn.patience
        tags = [
            tag for when in ('after', 'before') for tag in figures if tag.startswith(f'{when}_aggregation_val/val_')
        ]
        direction = required_direction if patience else higher_is_better
        # Without patience, the first metric of known direction decides; the loss is always one.
        found = ((tag, higher) for tag in tags if (higher := direction(tag.partition('/')[2])) is not None)
        for tag, higher in itertools.islice(found, 1):
            merit = figures[tag] if higher else -figures[tag]
            if merit > memo.get('best', -math.inf):
                best = {'best round': simulation.round - 1, 'best weights': simulation.group.eval_weights()}
                memo |= {'best': merit, 'stale': 0, **best}
            else:
                memo['stale'] = memo.get('stale', 0) + 1


class EarlyStopping(Callback):
    """``learn.patience``. It comes after ``BestModel``."""

    def on_round_end(self, simulation: Driver, figures: Mapping[str, float]) -> bool:
        return simulation.memo.get('stale', 0) >= simulation.args.learn.patience


class ShowProgress(Callback):
    """The bar or lines on the terminal."""

    def on_round_end(self, simulation: Driver, figures: Mapping[str, float]) -> None:
        train, tested = simulation.latest['train'], [tag for tag in figures if '_aggregation_test/' in tag]
        first = sorted(tested, key=lambda tag: tag.startswith('before'))[:1]
        loss = {name: x for name, x in train.items() if name == 'train_loss'} or dict(list(train.items())[:1])
        simulation.progress.round_done(
            simulation.round, loss | {x.partition('/')[2]: figures[x] for x in first}, bool(first)
        )
