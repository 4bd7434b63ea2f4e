"""This package feeds the trainer with episodes that the policy plays while it learns."""
