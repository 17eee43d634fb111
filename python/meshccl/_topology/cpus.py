"""Sets of CPUs, as lists like 0-3,8 and as hexadecimal masks."""

import itertools
import re
from collections.abc import Iterable

MOST_CPUS = 8192


def parse_list(text: str) -> list[int] | None:
    ranges = set()
    for piece in text.removesuffix(",").split(","):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", piece)
        if match is None:
            return None
        first, last = int(match[1]), int(match[2] or match[1])
        if not first <= last < MOST_CPUS:
            return None
        ranges.add(range(first, last + 1))
    if sum(map(len, ranges)) > MOST_CPUS:
        return None
    return sorted(set().union(*ranges))


def parse_mask(text: str) -> list[int] | None:
    """Of 32-bit words with commas between them, the highest first."""
    words = [word.strip() for word in text.strip().removeprefix("0x").split(",")]
    if not all(re.fullmatch("[0-9a-fA-F]+", word) for word in words):
        return None
    mask = int("".join(word.zfill(8) for word in words), 16)
    if mask.bit_length() > MOST_CPUS:
        return None
    return [cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1]


def format_list(cpus: Iterable[int]) -> str:
    pieces = []
    for _, run in itertools.groupby(enumerate(cpus), lambda pair: pair[1] - pair[0]):
        first, *rest = (cpu for _, cpu in run)
        pieces.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(pieces)
