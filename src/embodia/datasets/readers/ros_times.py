"""This module puts the topics of a ROS bag on one clock.

A message has up to two times: when it arrived at the recorder, and the stamp in its header.
"""

import numpy as np

from embodia.datasets import timestamps

_SAME_CLOCK_NS = 0.5e9  # two topics' headers share a clock if their delays differ by less than this

# The columns of a topic's timestamps, which are in nanoseconds.
_ARRIVAL_TIME = 0
_HEADER_TIME = 1


def on_one_clock(stamps: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Turn each topic's arrival and header times, [messages, 2], into nanoseconds on one clock.

    The headers' clock is used if any topic has one that runs. It may be a simulator's.
    """
    stamped = {topic: pairs for topic, pairs in stamps.items() if _header_clock_runs(pairs)}
    if stamped:
        return _on_header_clock(stamps, stamped)
    return {topic: pairs[:, _ARRIVAL_TIME] for topic, pairs in stamps.items()}


def was_set_back(stamps: np.ndarray) -> bool:
    """Tell whether a topic's headers go back in time, as after a simulator's reset, or with two clocks."""
    header_times = stamps[:, _HEADER_TIME]
    return bool(header_times.all()) and timestamps.run_backwards((header_times - header_times[0]) / 1e9)


def _header_clock_runs(stamps: np.ndarray) -> bool:
    """Tell whether every header has a time, and the times advance."""
    header_times = stamps[:, _HEADER_TIME]
    return bool(header_times.all() and np.ptp(header_times) > 0) and not was_set_back(stamps)


def _delays(stamps: np.ndarray) -> np.ndarray:
    """Return how long after its header's time each message arrived."""
    return stamps[:, _ARRIVAL_TIME] - stamps[:, _HEADER_TIME]


def _on_header_clock(stamps: dict[str, np.ndarray], stamped: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each topic's times in nanoseconds, on the header clock of the busiest `stamped` topic.

    The topics that share that clock keep their headers' times, and the least delayed of them is the
    reference. Any other message gets its arrival time, less the delay of the reference's latest message.
    """
    median_delays = {topic: np.median(_delays(pairs)) for topic, pairs in stamped.items()}
    busiest = max(stamped, key=lambda topic: len(stamped[topic]))
    on_clock = [
        topic
        for topic, delay in median_delays.items()
        if abs(delay - median_delays[busiest]) < _SAME_CLOCK_NS
    ]
    reference = stamped[min(on_clock, key=lambda topic: median_delays[topic])]
    reference_delays = _delays(reference)
    times = {}
    for topic, pairs in stamps.items():
        if topic in on_clock:
            times[topic] = pairs[:, _HEADER_TIME]
        else:
            arrivals = pairs[:, _ARRIVAL_TIME]
            latest = np.searchsorted(reference[:, _ARRIVAL_TIME], arrivals, side="right") - 1
            times[topic] = arrivals - reference_delays[np.maximum(latest, 0)]
    return times
