"""This package holds the networks of Cosmos3, and its flow-matching loss and sampler."""
