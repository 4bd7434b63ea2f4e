"""This package shards a model over ranks with FSDP2, and sums their gradients."""
