"""This module holds the exception by which a probe reports that there was nothing to check."""


class Absent(Exception):
    """Something optional is not there, which is no failure. The message says what that means for the user."""
