"""The keys that a private run's noise and sampling come from, one for each round."""

import hashlib
import hmac
import secrets

import numpy as np

from fling.utils.errors import FlingError


def subkey(key: bytes, purpose: str) -> bytes:
    """A key of 256 bits that tells nothing of ``key``, nor of the keys for other purposes."""
    return hmac.digest(key, purpose.encode(), 'sha256')


class SecretKeys:
    """A chain of hashes, of which only the link for the next round is held. The system draws the first."""

    def __init__(self, train_round: int = 0, key: bytes | None = None) -> None:
        self.round, self.key = train_round, key or secrets.token_bytes(32)

    def _link(self, train_round: int) -> bytes:
        if train_round < self.round:
            raise FlingError(f'group.privacy: round {train_round} has been aggregated, and its key is gone')
        key = self.key
        for _ in range(train_round - self.round):
            key = subkey(key, 'next round')
        return key

    def rng(self, train_round: int, purpose: str) -> np.random.Generator:
        """For draws that are never shown, since NumPy's generator can be predicted from its output."""
        return np.random.default_rng(int.from_bytes(subkey(self._link(train_round), purpose)))

    def spend(self, train_round: int) -> bytes:
        """The key of a round's noise. It is given once: that round and all before it are then forgotten."""
        noise = subkey(self._link(train_round), 'noise')
        self.round, self.key = train_round + 1, self._link(train_round + 1)
        return noise


class SeededKeys(SecretKeys):
    """Keys that anybody can make again from ``group.privacy.seed`` and the run's seed."""

    def __init__(self, privacy_seed: int, run_seed: int) -> None:
        super().__init__(0, hashlib.sha256(f'{privacy_seed}/{run_seed}'.encode()).digest())
        self._root = self.key

    def _link(self, train_round: int) -> bytes:
        return subkey(self._root, f'round {train_round}')
