"""How long the seeded searches run. FUZZ_SCALE=100 FUZZ_SEED=7 makes a longer round, on others."""

import os


def seeds(count):
    """`count` is enough for a short round."""
    first = int(os.environ.get("FUZZ_SEED", "0")) * 10**9
    return range(first, first + count * int(os.environ.get("FUZZ_SCALE", "1")))
