"""An agent's `init_from`: starting from the weights of another run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from slm_lab.agent.net.base import TRAINING_KEYS
from slm_lab.spec.errors import SpecError, show
from slm_lab.spec.settings import Settings, Whole, either, with_defaults
from slm_lab.storage.saved_run import SavedRun

_NET_KEYS_OF_FORMAT_1 = {"channel_norm": False}  # what its nets did, before there were these keys
_SEQUENCES = "SequenceReplay"  # with any other replay, a recurrent net reads stacked frames


class StartSettings(Settings):
    """A run's folder alone, or an object that also picks within the run."""

    run: str
    """The run's folder."""
    trial: Whole | None = None
    """By default, the best."""
    session: Whole | None = None
    """By default, the best."""
    agent: Whole | None = None
    """By default the only one, or else the one with this agent's index."""
    env: Whole | None = None
    """Where that agent's bodies have different weights: take only those in this environment."""
    body: Annotated[Whole | str | None, either("an index or a seat's name")] = None
    """The same for one body, by its `b` or its seat. By default, each body takes the weights of its like there."""
    checkpoint: Literal["best", "last"] | None = None
    """By default the best, or the last where the run has several agents."""
    population: bool = False
    """For an agent that evolves: start from that run's whole last population, and not from its champion."""
    trust: bool = False
    """Let a run from elsewhere name code of its own."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        block = {"run": str(value)} if isinstance(value, str | Path) else value
        latest = isinstance(block, Mapping) and block.get("run") == "latest"
        return {**block, "run": str(SavedRun("latest").path)} if latest else block

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.population and self.checkpoint == "best":
            raise SpecError('a run keeps only its last population. Remove this key, or "population".', "checkpoint")
        return self

    def saved_agent(self, a: int) -> dict[str, Any]:
        run = SavedRun(Path(self.run), self.trust)
        agents = run.policy(run.best_session(self.trial, self.session), self.checkpoint)["agents"]
        index = self.agent if self.agent is not None else 0 if len(agents) == 1 else a
        if index >= len(agents):
            raise SpecError(f'{self.run} has no agent {index}. Write {{"run": {show(self.run)}, "agent": 0}}.')
        return agents[index]

    def fill(self, block: dict[str, Any], a: int) -> dict[str, Any]:
        """An agent's block, with what it leaves out taken from the run."""
        saved, algorithm = self.saved_agent(a)["settings"], block.get("algorithm", {})
        if not isinstance(algorithm, Mapping):
            return block
        if algorithm.get("name", saved["algorithm"]["name"]) == saved["algorithm"]["name"]:
            if (saved["memory"] or {}).get("name") == _SEQUENCES and "name" in algorithm:
                block = with_defaults({"memory": {"name": _SEQUENCES}}, block)
            keys = ("net", "critic_net", "share_weights", *(() if "name" in algorithm else ("algorithm", "memory")))
            return with_defaults({key: saved[key] for key in keys if saved[key] is not None}, block)
        return with_defaults({"net": _architecture(saved["net"])} if saved["net"] else {}, block)

    def read(self, agent: Any, a: int) -> dict[str, Any]:
        """The saved weights and bodies, for an agent with these resolved settings. Its nets must compute the same."""
        saved = self.saved_agent(a)
        for role in ("net", "critic_net"):
            net = getattr(agent, role) or agent.net
            theirs = _architecture(saved["settings"][role] or saved["settings"]["net"] or {})
            for key, value in _architecture(net.model_dump(mode="json") if net else {}).items():
                if theirs.get(key, _NET_KEYS_OF_FORMAT_1.get(key)) != value:
                    raise SpecError(
                        f"{self.run} has {role}.{key} {show(theirs.get(key))}, but this agent {show(value)}"
                    )
        memories = [(saved["settings"]["memory"] or {}).get("name"), agent.memory and agent.memory.name]
        if _SEQUENCES in memories and {"Replay", "PrioritizedReplay"} & {*memories}:
            raise SpecError(f"{self.run} has memory.name {show(memories[0])}, and its net needs the same here")
        groups = [
            packed | {key: packed[key][index : index + 1] for key in ("slots", "seats", "labels")}
            for packed, index in pick_bodies(saved, self.env, self.body)
        ]
        start = {
            "weights": saved["weights"],
            "groups": saved["groups"] if (self.env, self.body) == (None, None) else groups,
        }
        return start | ({"population": self._population(saved, agent.algorithm.name)} if self.population else {})

    def _population(self, saved: dict[str, Any], name: str) -> dict[str, Any]:
        """The "settings" of the saved agent's algorithm, and its "attributes" in the run's last checkpoint."""
        settings, run = saved["settings"]["algorithm"], SavedRun(Path(self.run), self.trust)
        if settings["name"] != name:
            raise SpecError(f"{self.run} has a population of {settings['name']}, but this agent is {name}")
        state = run.last_state(run.best_session(self.trial, self.session))
        return {"settings": settings, "attributes": state["session"]["agents"][saved["a"]]["algorithm"]["parts"]}


def pick_bodies(saved: dict[str, Any], env: int | None, body: int | str | None) -> list[tuple[dict[str, Any], int]]:
    """Some of a saved agent's bodies, each as its group and its index there. `body` is a `b` or a seat."""
    bodies = [(packed, index, b) for packed in saved["groups"] for index, b in enumerate(packed["slots"])]
    picked = [
        (packed, index)
        for packed, index, b in bodies
        if env in (None, packed["e"]) and body in (None, b, *packed["seats"][index : index + 1])
    ]
    if not picked:
        known = [[packed["e"], b] for packed, _, b in bodies]
        raise SpecError(f"the agent has no such body. Its [env, body] pairs are {show(known)}.")
    return picked


def _architecture(net: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in net.items() if key not in TRAINING_KEYS}
