"""This package plays a policy's chunks of actions in real time. Nothing in it needs torch."""
