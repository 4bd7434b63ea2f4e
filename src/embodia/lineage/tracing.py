"""This module traces results, a run, a checkpoint, an export or a data set back to the source files.

Only the stored files are read, so tracing needs no MLflow.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embodia import checkpoints
from embodia.datasets import copies, layout, meta_files
from embodia.datasets.convert.ledger import SourceFiles
from embodia.errors import InputError
from embodia.eval import results
from embodia.eval.error_verdict import ErrorVerdict
from embodia.eval.trials import TrialVerdict
from embodia.eval.verdict import Verdict
from embodia.lineage import links
from embodia.platform.storage.blocks import open_seekable
from embodia.platform.storage.files import STORE_SCHEMES, location, parse_stored, read_json, read_stored
from embodia.platform.storage.output import BOOKKEEPING, StageRequest
from embodia.policies import Exported
from embodia.policies.lineage import DataRecord, PolicyRecord

type _Key = tuple[str, str | None]  # a location, and the identity or fingerprint of what lay there

_BROKEN = (links.GONE, links.CHANGED)


def trace(name: str | Path) -> dict[str, Any] | None:
    """Trace results, an export, a checkpoint or a run. Anything else, such as recordings, gives None."""
    if "://" in str(name) and not str(name).startswith(("file://", *STORE_SCHEMES)):
        return None
    path = location(name)
    if (path / layout.INFO).is_file():  # a drive's data set has the results of its trials beside meta/
        return None
    results_file = path if path.is_file() else path / results.SUMMARY
    if _is_results(results_file):
        return _trace_results(results_file)
    if path.is_file() and path.name == checkpoints.MANIFEST:
        path = path.parent
    # A data set's meta/ has a file of the same name as an export's.
    if (path / Exported.FILE).is_file() and path.name != "meta":
        return _trace_export(path)
    if (path / checkpoints.MANIFEST).is_file():
        return _trace_policies("checkpoint", path, [checkpoints.Checkpoint.open(path).record])
    run = path.parent if path.name == checkpoints.FOLDER else path
    saved = checkpoints.of_run(run)
    if saved:
        return _trace_policies("run", run, [checkpoint.record for checkpoint in saved])
    _refuse_untraceable_output(path)
    return None


def _is_results(file: Path) -> bool:
    """Tell whether a file is an evaluation's summary. Recordings may have a results.json of their own."""
    if not (file.suffix == ".json" and file.is_file()):
        return False
    if file.name == results.SUMMARY and (file.parent / results.ROWS).exists():
        return True
    with suppress(InputError):
        return {"version", "scores"} <= read_json(file).keys()
    return False


def _refuse_untraceable_output(path: Path) -> None:
    """Refuse a pipeline's output or an unfinished one, which would otherwise be taken for recordings."""
    request_file = path / BOOKKEEPING / "job.json"
    if not request_file.is_file():
        return
    stage = read_stored(request_file, StageRequest).stage
    if stage == "run":
        stages = ", ".join(sorted(entry.name for entry in path.iterdir() if entry.name != BOOKKEEPING))
        raise InputError(f"{path} holds a whole job. Give the folder of one of its stages: {stages}.")
    if stage in ("train", "reinforce", "eval", "export"):
        raise InputError(f"{path} holds nothing finished yet. Wait for `embodia {stage}`, or repeat it.")


def _trace_results(file: Path) -> dict[str, Any]:
    stored = read_json(file)
    if "baselines" in stored:
        errors = parse_stored(file, stored, ErrorVerdict)
        traced = _trace_policies("results", file.parent, errors.policies.values())
        return traced | errors.model_dump(mode="json", include={"data", "best", "scores"})
    if "trials" in stored:
        return _trace_trials(file, parse_stored(file, stored, TrialVerdict))
    verdict = parse_stored(file, stored, Verdict)
    versions = [setup.versions.get("embodia") for setups in verdict.setups.values() for setup in setups]
    traced = _trace_verdict(file, verdict) | verdict.model_dump(mode="json", include={"suite_name", "suite"})
    traced["code"] = [version for version in dict.fromkeys(versions) if version]
    return traced


def _trace_verdict(file: Path, verdict: Verdict) -> dict[str, Any]:
    """Trace a verdict's policies. Its planner is listed among them, and `planner` tells which it is."""
    traced = _trace_policies("results", file.parent, verdict.models)
    if verdict.planner:
        traced["planner"] = verdict.planner.model_dump(mode="json", exclude={"model"})
    return traced | verdict.model_dump(mode="json", include={"best", "ranking"})


def _trace_trials(file: Path, verdict: TrialVerdict) -> dict[str, Any]:
    traced = _trace_verdict(file, verdict)
    link = links.to_file(verdict.table, verdict.table_sha256, file.parent)
    traced["table"] = {"location": verdict.table} | link
    if link["state"] in _BROKEN:
        traced["broken"].append(verdict.table)
    return traced


def _trace_export(path: Path) -> dict[str, Any]:
    exported = read_stored(path / Exported.FILE, Exported)
    traced = _trace_policies("export", path, [exported.checkpoint] if exported.checkpoint else [])
    traced["code"] = [exported.code] if exported.code else []
    return traced


def _trace_policies(kind: str, path: Path, records: Iterable[PolicyRecord]) -> dict[str, Any]:
    """Describe policies and all that they were made from, with the state of each link.

    Each policy, base model and data set is listed once. Policies name each other by identity.
    """
    policies = _with_ancestors(records)
    base_models = _describe_base_models(policies, path)
    described_policies = [_describe_policy(policy, base_models, path) for policy in policies]
    described_datasets = [_describe_dataset(record, path) for record in _training_data(policies)]

    all_links = [*described_policies, *base_models.values(), *described_datasets]
    for described in described_datasets:
        all_links += described["sources"] + described["generated"] + described["augmented"]
    broken = [link["location"] for link in all_links if link["state"] in _BROKEN]
    return {
        "kind": kind,
        "location": str(path),
        "policies": described_policies,
        "datasets": described_datasets,
        "broken": list(dict.fromkeys(broken)),
    }


def _with_ancestors(records: Iterable[PolicyRecord]) -> list[PolicyRecord]:
    distinct = {}
    for record in records:
        for policy in record.ancestry():
            distinct[policy.location, policy.identity] = policy
    return list(distinct.values())


def _training_data(policies: Iterable[PolicyRecord]) -> list[DataRecord]:
    distinct: dict[_Key, DataRecord] = {}
    for policy in policies:
        if policy.training:
            distinct |= {(data.location, data.fingerprint): data for data in policy.training.data}
    return list(distinct.values())


def _describe_base_models(policies: Iterable[PolicyRecord], near: Path) -> dict[_Key, dict[str, Any]]:
    bases = [policy.base for policy in policies if policy.base]
    distinct = {(base.location, base.fingerprint): base for base in bases}
    return {
        key: base.model_dump(include={"location", "revision", "fingerprint"}) | links.to_model(base, near)
        for key, base in distinct.items()
    }


def _describe_policy(
    policy: PolicyRecord, base_models: Mapping[_Key, dict[str, Any]], near: Path
) -> dict[str, Any]:
    described = policy.model_dump(mode="json", exclude={"base", "exported_from", "training"})
    base = base_models[policy.base.location, policy.base.fingerprint] if policy.base else None
    if policy.kind == "checkpoint":
        described |= links.to_checkpoint(policy.location, policy.identity, near)
    else:  # a model is its own base, and a server or a replay has none
        described["state"] = base["state"] if base else links.UNCHECKED
    _, *ancestors = policy.ancestry()
    described["base"] = base
    described["made_from"] = ancestors[0].identity if ancestors else None
    described["training"] = None
    if policy.training:
        shown = {"location", "fingerprint", "edits", "held_out"}
        data = [record.model_dump(mode="json", include=shown) for record in policy.training.data]
        described["training"] = policy.training.model_dump(mode="json", exclude={"parent"}) | {"data": data}
    return described


def _describe_dataset(record: DataRecord, near: Path) -> dict[str, Any]:
    """Describe a data set and its sources. If it is lost, the record still says where they were."""
    described = record.summary() | links.to_dataset(record, near)
    if "found" in described:
        return described | of_dataset(location(described["found"]), record.sources)
    sources = [_describe_source(name, {}, near) for name in record.sources]
    return described | {"code": [], "sources": sources, "generated": [], "augmented": []}


def _describe_source(name: str, stamps: Mapping[str, str], near: Path) -> dict[str, Any]:
    return {"location": name, "files": list(stamps)} | links.to_source(name, stamps, near)


def of_dataset(root: Path, known_sources: Iterable[str] = ()) -> dict[str, Any]:
    """Return the code, the source files, the world models and the data that a data set was made by or from.

    `known_sources` are those that another record names, for a copy of the data set without its hidden files.
    """
    source_files = SourceFiles.read(root)
    stamps_by_source: dict[str, dict[str, str]] = {name: {} for name in known_sources}
    stamps_by_source |= source_files.sources
    return {
        "code": list(source_files.code),
        "sources": [_describe_source(name, stamps, root) for name, stamps in stamps_by_source.items()],
        "generated": _describe_generated(root),
        "augmented": _describe_augmented(root),
    }


def _tables_of(root: Path, column: str) -> Iterator[pa.Table]:
    """Yield one column of a data set's table of episodes, from each of its files that has it."""
    for file in meta_files.episode_files(root):
        with open_seekable(file) as stream, pq.ParquetFile(stream) as table:
            if column in table.schema_arrow.names:
                yield table.read([column], use_threads=False)


def _describe_augmented(root: Path) -> list[dict[str, Any]]:
    """Count the episodes that `augment` made, by the data set that they are copies of, and by mode."""
    counts = Counter(
        (copy_of.data, copy_of.fingerprint, copy_of.mode, copy_of.model)
        for table in _tables_of(root, copies.COPY_OF)
        for copy_of in copies.of_table(table)
        if copy_of and copy_of.data
    )
    return [
        {"location": data, "fingerprint": stored, "mode": mode, "model": model or None, "episodes": episodes}
        | links.to_original(data, stored, root)
        for (data, stored, mode, model), episodes in counts.items()
    ]


def _describe_generated(root: Path) -> list[dict[str, Any]]:
    """Count the episodes that each checkpoint generated, by mode and by the data that it started from."""
    counts: Counter[tuple[Any, ...]] = Counter()
    for table in _tables_of(root, layout.GENERATED):
        for origin in filter(None, layout.generated(table)):
            counts[origin.checkpoint, origin.identity, origin.mode, origin.data, origin.fingerprint] += 1
    described = []
    for (checkpoint, identity, mode, data, fingerprint), episodes in counts.items():
        group = {
            "location": checkpoint,
            "identity": identity,
            "mode": mode,
            "data": data,
            "fingerprint": fingerprint,
            "episodes": episodes,
        }
        described.append(group | links.to_checkpoint(checkpoint, identity, root))
    return described
