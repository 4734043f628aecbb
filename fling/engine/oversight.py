"""What a run asks of the engines beyond their results, and how they report what they could not do."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from fling.utils.errors import FlingError


class Unsupported(Exception):
    """A fast path cannot take a job, which is left as it was. The text says why."""


class Demotion(FlingError):
    """The work must be done again on a slower engine, and the run must stay there. The text says why."""

    engine = 'plain'
    in_order = False


class OutOfTurn(Demotion):
    """Clients cannot be taken through their work together: each must finish before the next starts."""

    engine = 'loop'


class SharedStateError(OutOfTurn):
    """Clients pass state to each other, so they must run in the order of their ids, in one process."""

    in_order = True


@dataclass
class Oversight:
    """For one chunk of clients."""

    plain: bool = False
    insist: bool = False
    """Whether every training job is to be stacked, even where that is slower."""
    audit: bool = False
    reads_module: bool = True
    """Whether the clients' code may look at ``self.model``."""
    check: Callable[[], None] = lambda: None
    """Raises ``OutOfTurn`` if code that ran out of its turn has changed what other clients can see."""
    unchecked: bool = False
    """Whether a client's own code has run since the last ``check``."""
    notes: dict[str, None] = field(default_factory=dict)
    audited: set[Hashable] = field(default_factory=set)
    """The kinds of job that have been audited."""

    def note(self, text: str) -> None:
        """Have the run's log say that a fast path was not taken."""
        self.notes[text] = None

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: contextvars.ContextVar[Oversight] = contextvars.ContextVar('oversight')


def current() -> Oversight:
    return _CURRENT.get(None) or Oversight()
