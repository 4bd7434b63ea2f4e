"""This module names the integer arithmetic that Python has no operator for."""


def ceil_div(numerator: int, denominator: int) -> int:
    """Divide and round up, without the rounding error of a float."""
    return (numerator + denominator - 1) // denominator
