"""What a dataset may take from the clients' samples under ``group.privacy``."""

from typing import Any


def is_private(args: Any) -> bool:
    return (args.get('group') or {}).get('privacy') is not None
