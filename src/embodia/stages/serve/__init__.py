"""This package holds the serve stage, for a policy and for a planner."""

from embodia.stages.serve.planner import ServePlanner
from embodia.stages.serve.policy import Serve

__all__ = ["Serve", "ServePlanner"]
