"""The training loop. It knows the policy protocol, and no model."""
