"""A starter for a team's own recordings: copies of the pipeline `own-teleop` and of its recipe."""

from pathlib import Path

from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.platform.storage.files import replacing


def init(folder: Path) -> dict[str, Path]:
    folder, pipeline = folder.expanduser(), settings.locate("pipeline", "own-teleop").read_bytes()
    files = {"pipeline": folder / "pipeline.yaml", "recipe": folder / "recipe.yaml"}
    texts = {
        files["pipeline"]: pipeline.replace(b"recipe: own-robot", b"recipe: recipe.yaml"),
        files["recipe"]: settings.locate("recipe", "own-robot").read_bytes(),
    }
    try:
        there = [path for path in texts if path.exists(follow_symlinks=False)]
        if other := [path for path in there if not path.is_file() or path.read_bytes() != texts[path]]:
            raise InputError(f"{other[0]} exists, and stays as it is. Name a new folder: embodia init FOLDER")
        for path in texts.keys() - there:
            with replacing(path) as scratch:
                scratch.write_bytes(texts[path])
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Name another folder.") from error
    return files
