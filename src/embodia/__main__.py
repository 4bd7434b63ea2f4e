"""This module lets `python -m embodia` run the command, as torchrun needs."""

from embodia.cli import main

main()
