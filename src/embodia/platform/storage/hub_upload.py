"""This module uploads a folder to a repository on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from embodia.errors import InputError
from embodia.platform.storage.output import BOOKKEEPING

_IN_A_NEW_REPOSITORY = {".gitattributes", "README.md"}


class Repository:
    """A repository is a model or a data set on the hub, which the user's own login may write to."""

    def __init__(self, name: str, kind: Literal["model", "dataset"]) -> None:
        from huggingface_hub import HfApi

        self._hub = HfApi()
        self._name = name
        self._kind = kind
        path = f"datasets/{name}" if kind == "dataset" else name
        self.url = f"{self._hub.endpoint}/{path}"

    def prepare(self, public: bool, our_file: str) -> None:
        """Create the repository, or refuse one that others can see unasked, or that lacks `our_file`."""
        with self._explaining():
            self._hub.create_repo(self._name, repo_type=self._kind, private=not public, exist_ok=True)
            info = self._hub.repo_info(self._name, repo_type=self._kind)
        if not (info.private or public):
            raise InputError(f"{self.url} is public. Add --public to write to it, or choose another name.")
        if info.private and public:
            raise InputError(f"{self.url} is private. Leave out --public, or change that in its settings.")
        files = {file.rfilename for file in getattr(info, "siblings", None) or ()} - _IN_A_NEW_REPOSITORY
        if files and our_file not in files:
            raise InputError(f"{self.url} holds files that Embodia did not export. Choose another name.")

    def replace_files(self, folder: Path, tag: str | None) -> None:
        """Replace the files by those of `folder`, and move `tag` there. The history keeps the old ones."""
        with self._explaining():
            self._hub.upload_folder(
                repo_id=self._name,
                repo_type=self._kind,
                folder_path=folder,
                commit_message="Export from Embodia",
                ignore_patterns=f"{BOOKKEEPING}/*",
                delete_patterns=["*/*", "*.safetensors", "*.json"],  # a licence that the user added stays
            )
            if tag:
                tags = self._hub.list_repo_refs(self._name, repo_type=self._kind).tags
                if any(known.name == tag for known in tags):
                    self._hub.delete_tag(self._name, tag=tag, repo_type=self._kind)
                self._hub.create_tag(self._name, tag=tag, repo_type=self._kind)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's errors share no base with its HTTP client's
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise InputError(
                    f"The hub does not let you write to {self.url} (HTTP {status}). Run `hf auth login` with "
                    "a token that may write, and check the owner's name."
                ) from error
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"Writing to {self.url} failed ({type(error).__name__}: {cause}). Check the name and the "
                "network, and repeat the command."
            ) from error
