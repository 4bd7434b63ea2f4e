"""Where things lie in a LeRobot v3 data set, and the one side file that we add to it."""

from pydantic import Field

from embodia.datasets.card import Card
from embodia.embodiment import Embodiment
from embodia.schema import Schema

INFO = "meta/info.json"  # written last: a data set without it is unfinished
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
EPISODES = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
DATA = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
SIDE_FILE = "meta/embodia.json"
FILES_PER_CHUNK = 1000


class Rejection(Schema):
    source: str
    reason: str


class SideFile(Schema):
    version: int = 1
    embodiment: Embodiment
    rejected: tuple[Rejection, ...] = ()
    card: Card | None = None  # as it was applied, with what it assumes
    notes: dict[str, int] = Field(default_factory=dict)  # what ingest said, and of how many episodes
