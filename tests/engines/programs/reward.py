"""A reward that cannot be learned. Each step still moves the weights, and the policy never settles on one answer."""

import zlib


def compute_score(solution_str, **_):
    return zlib.crc32(solution_str.encode()) / 2**32
