"""This package runs the tasks of LIBERO, by the rules of NVIDIA's evaluation of Cosmos3."""

from embodia.simulators.libero.simulator import Libero

__all__ = ["Libero"]
