"""How a vocabulary is laid out: its padding, and the digits of FSQ's codes. Checkpoints and tokens depend on it."""

import itertools
import math

_MULTIPLE = 128
MOST_UNFACTORED = 2**17  # codes


def padded_vocabulary(size: int) -> int:
    """Rows that a vocabulary takes: the same on every mesh, so a checkpoint fits them all."""
    return -(-size // _MULTIPLE) * _MULTIPLE


def fsq_levels(codes: int) -> list[int]:
    """Of each channel: from 5 to 8, as FSQ's authors advise, or none if no such levels make that many codes.

    A power of two has its bits dealt out evenly, at most three to a channel.
    """
    bits = codes.bit_length() - 1
    channels = math.ceil(bits / 3)
    if codes == 2**bits:
        return [2 ** len(range(channel, bits, channels)) for channel in range(channels)]
    ways = (way for n in range(1, 9) for way in itertools.combinations_with_replacement((8, 7, 6, 5), n))
    return next((list(way) for way in ways if math.prod(way) == codes), [])


def levels_of_parts(codes: int) -> list[list[int]]:
    """Of a factored token's low digits, and of its high ones."""
    levels = fsq_levels(codes)
    return [levels[: (half := (len(levels) + 1) // 2)], levels[half:]]


def digit_terms(levels: list[int]) -> list[tuple[int, ...]]:
    """The terms of a quadratic in some digits: each digit, and each product of two."""
    return [term for n in (1, 2) for term in itertools.combinations_with_replacement(range(len(levels)), n)]
