"""This module reports what an environment's managers know of its terms. `cards.py` interprets that."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .configuration import POLICY_GROUP, function_name, members


def describe(env: Any) -> dict[str, Any]:
    """Return the fields of a `cards.Description` that come from the managers."""
    from pxr import UsdPhysics

    sliding = {prim.GetName() for prim in env.sim.stage.Traverse() if prim.IsA(UsdPhysics.PrismaticJoint)}
    actions = [_action_term(env, name, sliding) for name in env.action_manager.active_terms]
    robot = actions[0]["asset"]
    robot_file = getattr(members(env.cfg.scene)[robot].spawn, "usd_path", robot)
    return {
        "robot": Path(robot_file).stem,
        "step_seconds": env.step_dt,
        "scenes": env.num_envs,
        "actions": actions,
        "observations": _observation_terms(env, robot, sliding),
        "is_concatenated": env.observation_manager.group_obs_concatenate.get(POLICY_GROUP, False),
        "terminations": env.termination_manager.active_terms,
    }


def _action_term(env: Any, name: str, sliding: set[str]) -> dict[str, Any]:
    term = env.action_manager.get_term(name)
    return {
        "name": name,
        "size": term.action_dim,
        "kind": type(term).__name__,
        "asset": term.cfg.asset_name,
        "slides": [joint in sliding for joint in getattr(term, "_joint_names", ())],
        "settings": json.loads(json.dumps(term.cfg.to_dict(), default=str)),
    }


def _observation_terms(env: Any, robot: str, sliding: set[str]) -> list[dict[str, Any]]:
    manager = env.observation_manager
    if POLICY_GROUP not in manager.active_terms:
        return []
    terms = members(members(manager.cfg)[POLICY_GROUP])
    described = []
    shapes = manager.group_obs_term_dim[POLICY_GROUP]
    for name, shape in zip(manager.active_terms[POLICY_GROUP], shapes, strict=True):
        term = terms[name]
        entity = term.params.get("asset_cfg")
        asset = entity.name if entity else robot
        described.append(
            {
                "name": name,
                "size": int(np.prod(shape)),
                "kind": function_name(term),
                "asset": asset,
                "slides": [joint in sliding for joint in _joint_names(env, asset, entity)],
                "is_altered": bool(term.scale is not None or term.modifiers or term.history_length),
            }
        )
    return described


def _joint_names(env: Any, asset: str, entity: Any) -> list[str]:
    """Return the joints of an asset that a term's `asset_cfg` selects. Without one, they are all."""
    import torch

    names = getattr(env.scene.articulations.get(asset), "joint_names", [])
    selected = torch.arange(len(names), device=env.device)[entity.joint_ids if entity else slice(None)]
    return [names[index] for index in selected.tolist()]
