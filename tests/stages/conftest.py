from tests.web import server  # noqa: F401
