"""Closed-loop evaluation: episodes, the scores that follow from them, and the report."""
