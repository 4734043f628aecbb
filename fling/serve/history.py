"""The record of rounds that ``currentRound.json`` holds: the open one, and those before it."""

import functools
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import pydantic
from pydantic.alias_generators import to_camel

from fling.serve.settings import Settings

HISTORY = 100
"""How many past rounds are remembered, beside the idle ones between them."""
IDLE = 'model unchanged (no updates)'


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        alias_generator=to_camel, populate_by_name=True, frozen=True, protected_namespaces=()
    )


class PastRound(_Record):
    model_version: str
    start_date: int
    close_date: int
    updates: int
    outcome: str
    number: int | None = None
    """Unknown for some rounds of format 1."""
    rounds: int = 1
    """Idle rounds in a row share one entry, with the name and number of the last."""
    scores: dict[str, float | None] | None = None
    """The test metrics of the model that this round made."""
    test_set: str | None = None
    """A digest of what that was scored on."""


class Round(_Record):
    """The open round. The first four fields are the protocol's, and dates are Unix milliseconds."""

    model_version: str = pydantic.Field(pattern=r'^[A-Za-z0-9_.-]{1,100}$')
    start_date: int
    end_date: int
    min_updates: pydantic.PositiveInt
    format: Literal[1, 2] = 1
    number: pydantic.NonNegativeInt = 0
    """How many rounds came before."""
    step: pydantic.NonNegativeInt = 0
    """How many of those changed the model."""
    fingerprint: str | None = None
    """A hash of the model and its shared names. The stored updates are valid only while it stays the same."""
    terms: tuple[int, int] | None = None
    """The settings ``time_window`` and ``min_updates`` behind the first fields."""
    past_rounds: tuple[PastRound, ...] = ()

    @functools.cached_property
    def public(self) -> dict[str, Any]:
        """What clients may see, under the names they see."""
        return self.model_dump(by_alias=True, exclude={'fingerprint', 'terms'})

    def upgraded(self) -> 'Round':
        """This record in format 2. Format 1 did not number past rounds, so they get numbers only if none is missing."""
        if self.format == 2:
            return self
        history: tuple[PastRound, ...] = ()
        for number, past in enumerate(self.past_rounds):
            known = len(self.past_rounds) == self.number
            history = _remember(history, past.model_copy(update={'number': number if known else None}))
        return self.model_copy(update={'format': 2, 'past_rounds': history})

    def closed(self, now: int, updates: int, outcome: str, **fields: Any) -> PastRound:
        own = self.model_dump(include={'model_version', 'start_date', 'number'})
        return PastRound(close_date=now, updates=updates, outcome=outcome, **own, **fields)


def schedule(settings: Settings, start: int) -> dict[str, Any]:
    """The fields of a round that follow from the settings."""
    window, count = settings.time_window, settings.min_updates
    return {'start_date': start, 'end_date': start + window, 'min_updates': count, 'terms': (window, count)}


def following(previous: Round | None, past: PastRound | None, settings: Settings, now: int, **fields: Any) -> Round:
    """The round that opens ``now``. ``past`` is what became of the previous one."""
    name = datetime.fromtimestamp(now // 1000, UTC).strftime('round_%Y%m%d_%H%M%S')
    if previous is not None:
        fields.setdefault('number', previous.number + 1)
        fields['past_rounds'] = _remember(previous.past_rounds, past) if past else previous.past_rounds
        earlier: tuple[Round | PastRound, ...] = (previous, *previous.past_rounds)
        if any(other.model_version.startswith(name) for other in earlier):
            name += f'_{fields["number"]}'
    return Round(model_version=name, format=2, **schedule(settings, now), **fields)


def _remember(history: Sequence[PastRound], past: PastRound) -> tuple[PastRound, ...]:
    follows = history and (past.number is None or history[-1].number == past.number - 1)
    if follows and history[-1].outcome == past.outcome == IDLE:
        *history, last = history
        past = past.model_copy(update={'start_date': last.start_date, 'rounds': last.rounds + 1})
    entries = (*history, past)
    busy = [place for place, entry in enumerate(entries) if entry.outcome != IDLE]
    return entries[busy[-HISTORY] :] if len(busy) > HISTORY else entries
