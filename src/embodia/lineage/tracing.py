"""From results, a run, a checkpoint, an export or a data set back to the source files, by the files alone."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from embodia import checkpoints
from embodia.datasets import dataset, layout
from embodia.datasets.convert.ledger import SourceFiles
from embodia.errors import InputError
from embodia.eval import results
from embodia.eval.verdict import Verdict
from embodia.lineage import links
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import location, read_json, read_stored
from embodia.platform.storage.output import BOOKKEEPING, StageRequest
from embodia.policies import Exported
from embodia.policies.lineage import DataRecord, PolicyRecord

_BROKEN = (links.GONE, links.CHANGED)


def trace(name: str | Path) -> dict[str, Any] | None:
    """None for anything else, such as recordings."""
    if "://" in str(name).removeprefix("file://").removeprefix("s3://"):
        return None
    path = location(name)
    if _is_results(file := path if path.is_file() else path / results.SUMMARY):
        verdict = read_stored(file, Verdict)
        versions = (setup.versions.get("embodia") for some in verdict.setups.values() for setup in some)
        about = verdict.model_dump(mode="json", include={"suite_name", "suite", "best", "ranking"})
        about["code"] = list(dict.fromkeys(filter(None, versions)))
        return _traced("results", file.parent, verdict.policies.values()) | about
    if path.is_file():
        path = path.parent if path.name == checkpoints.MANIFEST else path
    if (path / Exported.FILE).is_file() and path.name != "meta":
        exported = read_stored(path / Exported.FILE, Exported)
        about = {"code": [exported.code] if exported.code else []}
        return _traced("export", path, filter(None, [exported.checkpoint])) | about
    if (path / checkpoints.MANIFEST).is_file():
        return _traced("checkpoint", path, [checkpoints.Checkpoint.open(path).record])
    if found := checkpoints.of_run(run := path.parent if path.name == checkpoints.FOLDER else path):
        return _traced("run", run, [checkpoint.record for checkpoint in found])
    if (job := path / BOOKKEEPING / "job.json").is_file():
        if (stage := read_stored(job, StageRequest).stage) == "run":
            stages = ", ".join(sorted(entry.name for entry in path.iterdir() if entry.name != BOOKKEEPING))
            raise InputError(f"{path} holds a whole job. Give the folder of one of its stages: {stages}.")
        if stage in ("train", "eval", "export"):
            raise InputError(f"{path} holds nothing finished yet. Wait for `embodia {stage}`, or repeat it.")
    return None


def _is_results(file: Path) -> bool:
    """Recordings may come with a results.json of their own."""
    if not (file.suffix == ".json" and file.is_file()):
        return False
    if file.name == results.SUMMARY and (file.parent / results.ROWS).exists():
        return True
    with suppress(InputError):
        return {"version", "scores"} <= read_json(file).keys()
    return False


def _traced(kind: str, path: Path, records: Iterable[PolicyRecord]) -> dict[str, Any]:
    """Each policy, base model and data set is listed once. Policies name each other by identity."""
    records = list(records)
    policies = {(one.location, one.identity): one for record in records for one in record.ancestry()}.values()
    bases = {(one.base.location, one.base.fingerprint): one.base for one in policies if one.base}
    used = {(d.location, d.fingerprint): d for one in policies if one.training for d in one.training.data}
    models = {
        key: base.model_dump(include={"location", "revision", "fingerprint"}) | links.to_model(base, path)
        for key, base in bases.items()
    }

    def described(policy: PolicyRecord) -> dict[str, Any]:
        about = policy.model_dump(mode="json", exclude={"base", "exported_from", "training"})
        base = models[policy.base.location, policy.base.fingerprint] if policy.base else None
        if policy.kind == "checkpoint":
            about |= links.to_checkpoint(policy.location, policy.identity, path)
        else:
            about["state"] = base["state"] if base else links.UNCHECKED
        earlier = [one.identity for one in policy.ancestry()][1:]
        about |= {"base": base, "made_from": next(iter(earlier), None), "training": None}
        if training := policy.training:
            data = [one.model_dump(include={"location", "fingerprint"}) for one in training.data]
            about["training"] = training.model_dump(mode="json", exclude={"parent"}) | {"data": data}
        return about

    found: dict[str, Any] = {
        "policies": list(map(described, policies)),
        "datasets": [_dataset(record, path) for record in used.values()],
    }
    every = [*found["policies"], *models.values(), *found["datasets"]]
    every += [link for one in found["datasets"] for link in one["sources"] + one["generated"]]
    return {"kind": kind, "location": str(path), **found, "broken": _broken(every)}


def _broken(every: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(link["location"] for link in every if link["state"] in _BROKEN))


def _dataset(record: DataRecord, near: Path) -> dict[str, Any]:
    about = record.model_dump(mode="json", exclude={"card"}) | links.to_dataset(record, near)
    if "found" in about:
        return about | of_dataset(location(about["found"]), record.sources)
    sources = [{"location": name, "files": []} | links.to_source(name, {}, near) for name in record.sources]
    return about | {"code": [], "sources": sources, "generated": []}


def of_dataset(root: Path, known: Iterable[str] = ()) -> dict[str, Any]:
    """`known` are sources that something else remembers, for a copy that lacks the hidden files."""
    read = SourceFiles.read(root)
    sources = [
        {"location": name, "files": list(stamps)} | links.to_source(name, stamps, root)
        for name, stamps in ({name: dict[str, str]() for name in known} | read.sources).items()
    ]
    return {"code": list(read.code), "sources": sources, "generated": _generated(root)}


def _generated(root: Path) -> list[dict[str, Any]]:
    """How many episodes each checkpoint imagined, by mode and by the data that it went on from."""
    counts: Counter[tuple[Any, ...]] = Counter()
    keys = ("location", "identity", "mode", "data", "fingerprint")
    for file in dataset.episode_files(root):
        with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
            if "generated" in table.schema_arrow.names:
                origins = layout.generated(table.read(["generated"], use_threads=False))
                counts.update((o.checkpoint, o.identity, o.mode, o.data, o.fingerprint) for o in origins if o)
    return [
        dict(zip(keys, origin, strict=True), episodes=count) | links.to_checkpoint(origin[0], origin[1], root)
        for origin, count in counts.items()
    ]
