"""What `inspect` prints of where something came from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

_FILES_SHOWN = 3
_STATES = {"ok": "", "gone": "GONE", "changed": "CHANGED", "unchecked": "not checked"}


def lines(traced: dict[str, Any]) -> Iterator[str]:
    yield f"{traced['location']} ({traced['kind']})"
    if traced.get("suite_name"):
        yield _row("suite", f"{traced['suite_name']}: {', '.join(traced['suite']['tasks'])}")
    yield from (_row("code", code) for code in traced.get("code", ()))
    scores = {one["checkpoint"]: one for one in traced.get("ranking", ())}
    names = {policy["identity"]: policy["location"] for policy in reversed(traced["policies"])}
    alike = defaultdict(list)
    for policy in traced["policies"]:
        alike[repr([policy[key] for key in ("training", "base", "made_from")])].append(policy)
    for policies in alike.values():
        yield ""
        for policy in policies:
            facts = [
                f"identity {policy['identity']}",
                *[f"serves {policy['serves']}"] * bool(policy["serves"]),
            ]
            if score := scores.get(policy["location"]):
                facts.insert(0, f"solved {score['successes']}/{score['episodes']} ({score['verdict']})")
            yield from (_row(policy["kind"], _link(policy)), _row("", ", ".join(facts)))
        yield from _origin(policies[0], names)
    for data in traced["datasets"]:
        yield from ("", _row("data set", _link(data)))
        yield _row(
            "", f"{data['episodes']} episodes, {data['frames']} frames, fingerprint {data['fingerprint']}"
        )
        yield from of_dataset(data)
    yield ""
    if not traced["policies"]:
        yield "It does not say which checkpoints it came from."
    elif traced["broken"]:
        yield f"Links that are gone or have changed: {len(traced['broken'])}."
    else:
        yield "No link is gone or has changed."


def _origin(policy: dict[str, Any], names: dict[str, str]) -> Iterator[str]:
    if training := policy["training"]:
        recipe = training["recipe"]
        sizes = f"{recipe['steps']} steps of {recipe['batch']} windows, seed {recipe['seed']}"
        yield _row("run", training["run"])
        yield _row("recipe", f"{training['recipe_name']}: {sizes} (--json has every key)")
        yield from (_row("code", code) for code in training["code"])
        yield from (_row("data", data["location"]) for data in training["data"])
    if policy["made_from"]:
        yield _row("made from", names[policy["made_from"]])
    if (base := policy["base"]) and policy["kind"] == "checkpoint":
        yield _row("base", f"{base['location']} at {base['revision']}" if base["revision"] else _link(base))


def of_dataset(data: dict[str, Any]) -> Iterator[str]:
    yield from (_row("code", code) for code in data["code"])
    for source in data["sources"]:
        yield _row("source", _link(source))
        for key, word in {"files": "", "gone": " GONE", "changed": " CHANGED"}.items():
            if files := source.get(key):
                some = ", ".join(files[:_FILES_SHOWN]) + ", ..." * (len(files) > _FILES_SHOWN)
                yield _row("", f"{len(files)} file{'s' * (len(files) > 1)}{word}: {some}")
    for made in data["generated"]:
        by = _link(made)
        yield _row(
            "generated", f"{made['episodes']} episodes by {by} in mode {made['mode']} from {made['data']}"
        )


def _row(label: str, text: str) -> str:
    return f"  {label:<11}{text}"


def _link(link: dict[str, Any]) -> str:
    state = f"now at {link['found']}" if link["state"] == "moved" else _STATES[link["state"]]
    return f"{link['location']}  [{state}]" if state else link["location"]
