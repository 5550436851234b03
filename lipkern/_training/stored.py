"""The optimiser's state as plain data and tensors, which a default `torch.load` accepts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lipkern import rates
from lipkern._training.groups import RateFunction

FORMAT_VERSION = 1
_PARTS = ("state", "param_groups", "run")
_RATES = {
    kind.__name__: kind
    for kind in (rates.Constant, rates.Exponential, rates.Hybrid, rates.Logarithmic, rates.Polynomial)
}


def stored_rate(rate: RateFunction | None) -> list[Any] | None:
    """A user's own function is only marked."""
    if isinstance(rate, rates.Rate) and _RATES.get(type(rate).__name__) is type(rate):
        return [type(rate).__name__, *dataclasses.astuple(rate)]
    return None if rate is None else ["own"]


def _loaded_rate(stored: list[Any] | None, current: RateFunction | None) -> RateFunction | None:
    if stored is None:
        return None
    if stored[0] in _RATES:
        return _RATES[stored[0]](*stored[1:])
    if stored_rate(current) != stored:
        raise ValueError(
            "the state was saved with a rate function of your own; build the optimiser with it again"
        )
    return current


def saved(state_dict: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    """From what `torch.optim.Optimizer.state_dict` gives."""
    groups = [group | {"rate": stored_rate(group["rate"])} for group in state_dict["param_groups"]]
    return state_dict | {"param_groups": groups, "format_version": FORMAT_VERSION, "run": dict(run)}


def loaded(state_dict: Any, own_groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Checked, and as `torch.optim.Optimizer.load_state_dict` takes it."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
    if (version := state_dict.get("format_version")) != FORMAT_VERSION:
        raise ValueError(
            f"state_dict must have LipschitzGD's format version {FORMAT_VERSION}, got {version!r}"
        )
    if missing := [part for part in _PARTS if part not in state_dict]:
        raise ValueError(f"state_dict must be whole, got one without {missing[0]!r}")
    states, groups = state_dict["state"], state_dict["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in own_groups]:
        raise ValueError("state_dict must have the parameter groups of this optimiser, got others")
    restored = []
    for group, own in zip(groups, own_groups):
        restored.append(group | {"rate": _loaded_rate(group["rate"], own["rate"])})
        for index, parameter in zip(group["params"], own["params"]):
            if (state := states.get(index)) and state["last"].shape != parameter.shape:
                raise ValueError(
                    f"state_dict must fit a parameter of shape {tuple(parameter.shape)}, "
                    f"got {tuple(state['last'].shape)}"
                )
    return {"state": states, "param_groups": restored}
