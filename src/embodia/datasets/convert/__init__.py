"""This package converts recordings into a LeRobot v3 data set."""
