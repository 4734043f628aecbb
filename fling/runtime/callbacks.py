"""Callbacks: code that follows a run from round to round, and may stop it."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from fling.utils.console import notice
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

    def on_round_end(self, simulation: Any, figures: Mapping[str, float]) -> None:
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

    def on_round_end(self, simulation: Any, figures: Mapping[str, float]) -> bool:
        return simulation.memo.get('stale', 0) >= simulation.args.learn.patience


_SILENCE = 10.0  # seconds after which a round without a test gets a plain line too


def describe(figures: Mapping[str, float]) -> str:
    """Such as ``test_acc 91.20%, test_loss 0.3012``."""
    return ', '.join(f'{name} {x:.2%}' if '_acc' in name else f'{name} {x:.4g}' for name, x in figures.items())


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's thread would keep workers from being forked


class Progress(Callback):
    """What the terminal shows: one bar, or plain lines if it is not a terminal.

    Rounds are numbered from 0, as in the logs. The bar names the one being played, and a line the one that ended.
    """

    def __init__(self, first: int, total: int, quiet: bool) -> None:
        self._first, self._total, self._quiet = first, total, quiet
        self._started = self._last_line = time.monotonic()
        self._latest: dict[str, float] = {}
        self._bar: tqdm | None = None
        if not quiet and sys.stderr.isatty():
            layout = '{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}'
            self._bar = _Bar(
                desc=f'Round {first}/{total}', total=total, initial=first, bar_format=layout, smoothing=0, miniters=0,
                dynamic_ncols=True, leave=False,
            )  # fmt: skip

    def advance(self, rounds: float) -> None:
        """Move the bar to a number of rounds done, which may be a fraction."""
        if self._bar is not None:
            self._bar.update(min(rounds, self._total) - self._bar.n)

    def show(self, activity: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(activity.capitalize())

    def on_round_end(self, simulation: Any, figures: Mapping[str, float]) -> None:
        """Show the training loss, and the first test score if there is one."""
        done, train = simulation.round, simulation.latest.get('train', {})
        tested = [tag for when in ('after', 'before') for tag in figures if tag.startswith(f'{when}_aggregation_test/')]
        shown = {name: train[name] for name in (['train_loss'] if 'train_loss' in train else list(train)[:1])}
        self._latest |= (shown := shown | {tag.partition('/')[2]: figures[tag] for tag in tested[:1]})
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(f'Round {done}/{self._total}', refresh=False)
            self._bar.set_postfix_str(describe(self._latest), refresh=False)
            self.advance(done)
        elif not self._quiet and (tested or now - self._last_line > _SILENCE):
            left = (now - self._started) / (done - self._first) * (self._total - done)
            notice(f'Round {done - 1}: {describe(shown)}; {done}/{self._total} done, {tqdm.format_interval(left)} left')
            self._last_line = now

    def elapsed(self) -> str:
        return tqdm.format_interval(time.monotonic() - self._started)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
