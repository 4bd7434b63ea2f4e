"""From robot recordings to a fine-tuned, evaluated Cosmos3 policy."""

__all__: list[str] = []
