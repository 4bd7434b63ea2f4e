from tests.gcs import gcs, gs_path  # noqa: F401
from tests.web import server  # noqa: F401
