"""This module writes starter files for a team's own recordings: the pipeline `own-teleop` and its recipe."""

from pathlib import Path

from embodia.errors import InputError
from embodia.platform.config import settings
from embodia.platform.storage.files import replacing


def init(folder: Path) -> dict[str, Path]:
    """Write pipeline.yaml and recipe.yaml, and return their paths. No file is ever overwritten."""
    folder = folder.expanduser()
    pipeline_file = folder / "pipeline.yaml"
    recipe_file = folder / "recipe.yaml"
    pipeline = settings.locate("pipeline", "own-teleop").read_bytes()
    contents = {
        pipeline_file: pipeline.replace(b"recipe: own-robot", b"recipe: recipe.yaml"),
        recipe_file: settings.locate("recipe", "own-robot").read_bytes(),
    }
    try:
        existing = [path for path in contents if path.exists(follow_symlinks=False)]
        edited = [path for path in existing if not path.is_file() or path.read_bytes() != contents[path]]
        if edited:
            raise InputError(
                f"{edited[0]} exists, and stays as it is. Name a new folder: embodia init FOLDER"
            )
        for path in contents.keys() - existing:
            with replacing(path) as scratch:
                scratch.write_bytes(contents[path])
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Name another folder.") from error
    return {"pipeline": pipeline_file, "recipe": recipe_file}
