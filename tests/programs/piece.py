"""What one feature adds to a program."""

from typing import NamedTuple


class Piece(NamedTuple):
    """Lines of source for each place in a program. ``$`` becomes a suffix that no other piece has."""

    forward: str = ''
    """Changes ``h``, which has six features for each sample."""
    init: str = ''
    """In the model's ``__init__``."""
    top: str = ''
    client: str = ''
    """In the body of the client's class."""
    before: str = ''
    context: str = ''
    """Adds to the dict ``context``."""
    objective: str = ''
    """Changes ``loss`` and ``metrics``."""
    gradient: str = ''
    """Changes ``g``."""
    epoch: str = ''
    after: str = ''
    train: str = ''
    """Before ``super().train``."""
    server: str = ''
    """After each aggregation."""
    final: str = ''
    """Adds to the dict ``state``, once the run is over."""
