"""Deflate on several cores. Each block is compressed alone, so the bytes never depend on timing."""

import zlib
from collections import deque
from concurrent.futures import Executor, Future

BLOCK = 1 << 20
_WINDOW = 1 << 15
_SAMPLE = 1 << 14
_LEVEL = 6
#: Data that keeps more than this share of its size is stored.
_INCOMPRESSIBLE = 0.98


def compresses(sample: bytes) -> bool:
    return len(zlib.compress(sample, 1)) < _INCOMPRESSIBLE * len(sample)


class ParallelDeflate:
    """Has the two methods that zipfile calls on a compressor."""

    def __init__(self, pool: Executor, depth: int) -> None:
        self._pool = pool
        self._depth = depth
        self._pending: deque[Future[bytes]] = deque()
        self._window = b""

    def compress(self, block: bytes) -> bytes:
        self._pending.append(self._pool.submit(_deflate, block, self._window))
        self._window = block[-_WINDOW:]
        return self._pending.popleft().result() if len(self._pending) > self._depth else b""

    def flush(self) -> bytes:
        ending = zlib.compressobj(wbits=-15).flush()
        return b"".join(block.result() for block in self._pending) + ending


def _deflate(block: bytes, window: bytes) -> bytes:
    level, strategy = _LEVEL, zlib.Z_DEFAULT_STRATEGY
    if len(block) == BLOCK:
        # Weights have no repeats to find, and the search for them is most of the time.
        step = BLOCK // 4
        sample = b"".join(block[at : at + _SAMPLE // 4] for at in range(step // 2, BLOCK, step))
        usual, plain = (len(_with(sample, _LEVEL, s, b"")) for s in (strategy, zlib.Z_HUFFMAN_ONLY))
        if usual >= _INCOMPRESSIBLE * len(sample):
            level = 0
        elif plain <= usual * 1.02:
            strategy = zlib.Z_HUFFMAN_ONLY
    return _with(block, level, strategy, window)


def _with(data: bytes, level: int, strategy: int, window: bytes) -> bytes:
    compressor = zlib.compressobj(level, zlib.DEFLATED, -15, 8, strategy, window)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)
