"""This package estimates a job's memory and speed, and chooses its layout from them."""
