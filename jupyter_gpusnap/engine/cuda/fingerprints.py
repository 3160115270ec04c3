"""What pieces of GPU memory hold, without their bytes. shim/fingerprints.c says why equal ones can be trusted."""

from __future__ import annotations

import functools
import hashlib
import os
from dataclasses import dataclass

PIECE_BYTES = 4 * 2**20
SIZE = 32
OF_ZEROS = bytes(SIZE)

_SEED_BYTES = 32


@dataclass(frozen=True)
class Fingerprints:
    seed: bytes  # of the key. Only those with one seed can be compared
    values: tuple[bytes, ...]

    def encode(self) -> bytes:
        return b"".join((self.seed, *self.values))

    @classmethod
    def decode(cls, data: bytes) -> Fingerprints:
        return cls(data[:_SEED_BYTES], tuple(data[at : at + SIZE] for at in range(_SEED_BYTES, len(data), SIZE)))


def new_seed() -> bytes:
    return os.urandom(_SEED_BYTES)


@functools.lru_cache(maxsize=1)
def key_of(seed: bytes) -> bytes:
    return hashlib.shake_128(seed).digest(2 * PIECE_BYTES + SIZE)
