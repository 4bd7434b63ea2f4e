"""This module formats what `inspect` prints about where an output came from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from embodia.wording import counted

_FILES_SHOWN = 3
_STATE_LABELS = {"ok": "", "gone": "GONE", "changed": "CHANGED", "unchecked": "not checked"}
_FILE_LIST_SUFFIXES = {"files": "", "gone": " GONE", "changed": " CHANGED"}


def lines(traced: dict[str, Any]) -> Iterator[str]:
    """Yield the lines for traced results, or for a run, a checkpoint or an export."""
    yield f"{traced['location']} ({traced['kind']})"
    if traced.get("suite_name"):
        yield _row("suite", f"{traced['suite_name']}: {', '.join(traced['suite']['tasks'])}")
    if traced.get("data"):
        yield _row("scored on", traced["data"])
    if traced.get("table"):
        yield _row("trials", _link_text(traced["table"]))
    if traced.get("table") and not traced["policies"]:  # a table gives only their names
        for standing in traced["ranking"]:
            yield _row("policy", f"{standing['checkpoint']}: {_solved(standing)}")
    if traced.get("planner"):
        yield _row("planner", traced["planner"]["name"])
    for code in traced.get("code", ()):
        yield _row("code", code)
    yield from _policy_lines(traced)
    for data in traced["datasets"]:
        yield ""
        yield _row("data set", _link_text(data))
        sizes = f"{counted('episode', data['episodes'])}, {counted('frame', data['frames'])}"
        yield _row("", f"{sizes}, fingerprint {data['fingerprint']}")
        yield from of_dataset(data)
    yield ""
    if not traced["policies"]:
        yield "It does not say which checkpoints it came from."
    elif traced["broken"]:
        yield f"Links that are gone or have changed: {len(traced['broken'])}."
    else:
        yield "No link is gone or has changed."


def _policy_lines(traced: dict[str, Any]) -> Iterator[str]:
    """Yield the policies in groups that share an origin, as a run's checkpoints do, and that origin once."""
    scores = {standing["checkpoint"]: standing for standing in traced.get("ranking", ())}
    # Reversed, so that of several policies with one identity the first gives the location.
    locations = {policy["identity"]: policy["location"] for policy in reversed(traced["policies"])}
    by_origin = defaultdict(list)
    for policy in traced["policies"]:
        origin = repr([policy["training"], policy["base"], policy["made_from"]])
        by_origin[origin].append(policy)
    for policies in by_origin.values():
        yield ""
        for policy in policies:
            yield _row(policy["kind"], _link_text(policy))
            yield _row("", _policy_facts(policy, scores.get(policy["location"])))
        yield from _origin_lines(policies[0], locations)


def _policy_facts(policy: dict[str, Any], score: dict[str, Any] | None) -> str:
    facts = []
    if score:
        facts.append(_solved(score))
    facts.append(f"identity {policy['identity']}")
    if policy["serves"]:
        facts.append(f"serves {policy['serves']}")
    return ", ".join(facts)


def _solved(standing: dict[str, Any]) -> str:
    return f"solved {standing['successes']}/{standing['episodes']} ({standing['verdict']})"


def _origin_lines(policy: dict[str, Any], locations: dict[str, str]) -> Iterator[str]:
    """Yield how a policy was trained and from what. `locations` holds each policy's, by identity."""
    training = policy["training"]
    if training:
        recipe = training["recipe"]
        batch = counted("decision" if training["suite"] else "window", recipe["batch"])
        sizes = f"{counted('step', recipe['steps'])} of {batch}, seed {recipe['seed']}"
        yield _row("run", training["run"])
        yield _row("recipe", f"{training['recipe_name']}: {sizes} (--json has every key)")
        if training["suite"]:
            played = [*training["suite"]["tasks"], *training["suite"]["variations"]]
            yield _row("played in", f"{training['suite_name']}: {', '.join(played)}")
        for code in training["code"]:
            yield _row("code", code)
        for data in training["data"]:
            yield _row("data", data["location"])
            if data["edits"]:
                yield _row("", f"with the edits in {training['run']}/edits/{data['edits']}.json")
    if policy["made_from"]:
        yield _row("made from", locations[policy["made_from"]])
    base = policy["base"]
    if base and policy["kind"] == "checkpoint":
        text = f"{base['location']} at {base['revision']}" if base["revision"] else _link_text(base)
        yield _row("base", text)


def of_dataset(data: dict[str, Any]) -> Iterator[str]:
    """Yield the lines for a data set's code, its source files and its generated or augmented episodes."""
    for code in data["code"]:
        yield _row("code", code)
    for source in data["sources"]:
        yield _row("source", _link_text(source))
        for key, suffix in _FILE_LIST_SUFFIXES.items():
            if source.get(key):
                yield _row("", _file_list(source[key], suffix))
    for group in data["generated"]:
        origin = f"by {_link_text(group)} in mode {group['mode']} from {group['data']}"
        yield _row("generated", f"{counted('episode', group['episodes'])} {origin}")
    for group in data["augmented"]:
        model = f" with {group['model']}" if group["model"] else ""
        origin = f"in mode {group['mode']}{model} from {_link_text(group)}"
        yield _row("augmented", f"{counted('episode', group['episodes'])} {origin}")


def _file_list(files: list[str], suffix: str) -> str:
    names = ", ".join(files[:_FILES_SHOWN])
    if len(files) > _FILES_SHOWN:
        names += ", ..."
    return f"{counted('file', len(files))}{suffix}: {names}"


def _row(label: str, text: str) -> str:
    return f"  {label:<11}{text}"


def _link_text(link: dict[str, Any]) -> str:
    """Return a link's location, and its state unless all is well."""
    state = f"now at {link['found']}" if link["state"] == "moved" else _STATE_LABELS[link["state"]]
    return f"{link['location']}  [{state}]" if state else link["location"]
