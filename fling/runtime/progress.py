"""What the terminal shows while a run is going: one bar, or plain lines if it is not a terminal."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

from fling.utils.console import notice

_SILENCE = 10.0  # seconds after which a round without a test gets a plain line too


def describe(figures: Mapping[str, float]) -> str:
    """Such as ``test_acc 91.20%, test_loss 0.3012``."""
    return ', '.join(f'{name} {x:.2%}' if '_acc' in name else f'{name} {x:.4g}' for name, x in figures.items())


class Progress:
    """Rounds are numbered from 0, as in the logs. The bar names the one being played, and a line the one that ended."""

    def __init__(self, first: int, total: int, quiet: bool) -> None:
        self._first, self._total, self._quiet = first, total, quiet
        self._started = self._last_line = time.monotonic()
        self._latest: dict[str, float] = {}
        self._bar: tqdm | None = None
        if not quiet and sys.stderr.isatty():
            layout = '{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}'
            self._bar = tqdm(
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

    def round_done(self, done: int, figures: Mapping[str, float], tested: bool) -> None:
        self._latest |= figures
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_description_str(f'Round {done}/{self._total}', refresh=False)
            self._bar.set_postfix_str(describe(self._latest), refresh=False)
            self.advance(done)
        elif not self._quiet and (tested or now - self._last_line > _SILENCE):
            left = (now - self._started) / (done - self._first) * (self._total - done)
            notice(
                f'Round {done - 1}: {describe(figures)}; {done}/{self._total} done, {tqdm.format_interval(left)} left'
            )
            self._last_line = now

    def elapsed(self) -> str:
        return tqdm.format_interval(time.monotonic() - self._started)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
