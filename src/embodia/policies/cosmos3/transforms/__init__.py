"""This package turns a robot's pictures, numbers and task into the inputs of Cosmos3."""
