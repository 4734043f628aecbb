"""The uploads that were refused since the server started, for the status page."""

import re
from typing import Any

MAX_KINDS = 20
_DETAILS = re.compile(r"""'.*'|".*"|[0-9]+""")


class Refusals:
    """Counts by kind. Nothing says who sent an upload, or when within its round."""

    def __init__(self) -> None:
        self._total = 0
        self._kinds: dict[tuple[int, str], dict[str, Any]] = {}

    def add(self, status: int, cause: str, round_number: int) -> None:
        """Causes that differ only in a name or a number are of one kind, so one client cannot crowd out the others."""
        kind = status, _DETAILS.sub('', cause)
        count = self._kinds.pop(kind, {'count': 0})['count'] + 1
        self._kinds[kind] = {'status': status, 'cause': cause, 'count': count, 'round': round_number}
        self._total += 1
        if len(self._kinds) > MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]

    def public(self) -> dict[str, Any]:
        """The total, and for the latest kinds their count, and their last cause and round."""
        return {'refused': self._total, 'refusals': list(reversed(self._kinds.values()))}
