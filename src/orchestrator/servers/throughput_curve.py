"""The batch size at which a server is at its best: the smallest that keeps it at full throughput.

A larger one yields no more tokens a second, and only slows the long rollouts that the trainer waits for.
"""

import math
from dataclasses import dataclass

BUCKET_RATIO = 1.1  # between neighbouring batch sizes
MIN_READINGS, MIN_PASSES = 3, 100  # at one size, before its throughput counts
FADING = 0.98  # what each reading leaves of the earlier ones at its size
MEMORY = 2000  # readings after which a size is forgotten, since contexts grow and shrink as the model learns
NEAR_THE_BEST = 0.97
NEIGHBOURHOOD, LEAP = 1.25, 1.5  # ratios: to a size that counts as near, and to one that is tried


@dataclass(slots=True)
class _Bucket:
    rollout_seconds: float = 0.0
    tokens: float = 0.0
    seconds: float = 0.0
    num_readings: int = 0
    num_passes: float = 0.0
    last_reading: int = 0


class ThroughputCurve:
    """One server's tokens a second, by the size of its batch."""

    def __init__(self) -> None:
        self._buckets: dict[int, _Bucket] = {}
        self._num_readings = 0

    def add(self, batch: float, tokens: float, seconds: float) -> None:
        self._num_readings += 1
        bucket = self._buckets.get(key := round(math.log(max(1, batch), BUCKET_RATIO)))
        if bucket is None or self._num_readings - bucket.last_reading >= MEMORY:
            bucket = self._buckets[key] = _Bucket()
        bucket.rollout_seconds = FADING * bucket.rollout_seconds + batch * seconds
        bucket.tokens = FADING * bucket.tokens + tokens
        bucket.seconds = FADING * bucket.seconds + seconds
        bucket.num_readings += 1
        bucket.num_passes += tokens / batch
        bucket.last_reading = self._num_readings

    def next_batch(self) -> tuple[float, bool]:
        """The batch to run, and whether the curve is known to level off above it.

        That is the smallest which is nearly as fast as any, or else a neighbour of it that has yet to be measured.
        """
        rates = {
            each.rollout_seconds / each.seconds: each.tokens / each.seconds
            for each in self._buckets.values()
            if each.num_readings >= MIN_READINGS
            and each.num_passes >= MIN_PASSES
            and self._num_readings - each.last_reading < MEMORY
        }
        if not rates:
            return 0, False
        enough = NEAR_THE_BEST * max(rates.values())
        knee = min(batch for batch, rate in rates.items() if rate >= enough)
        if max(rates) < NEIGHBOURHOOD * knee:
            return LEAP * knee, False
        below = max((batch for batch in rates if batch < knee), default=knee / LEAP**2)
        return (knee if knee < NEIGHBOURHOOD * below else math.sqrt(below * knee)), True
