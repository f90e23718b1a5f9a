"""Whole-number arithmetic that deserves a name."""


def ceil_div(number: int, divisor: int) -> int:
    """Divide and round up, exactly at any size."""
    return -(-number // divisor)
