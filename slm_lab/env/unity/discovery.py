"""Finding out what a scene holds. A player tells of a behaviour only when one of its agents first reports."""

from dataclasses import replace
from typing import Any, NamedTuple

from slm_lab.env.unity.behaviour import Behaviour
from slm_lab.env.unity.player import Player
from slm_lab.space.seating import Seating
from slm_lab.spec.errors import SpecError

DISCOVERY_STEPS = 1000


class Finding(NamedTuple):
    a: int
    description: dict[str, Any]
    bodies: int


def discover(player: Player, seating: Seating) -> list[Finding]:
    """Reset the player, and step it until every agent of the spec has a behaviour. They are in order of name."""
    descriptions: dict[str, dict[str, Any]] = {}
    behaviours: dict[str, Behaviour] = {}
    bodies: dict[str, int] = {}
    uncounted = replace(seating, counts=dict.fromkeys(seating.counts))  # `assign` would count seats, not bodies
    problem = SpecError('no agent asked for a decision. Is their Behavior Type "Default"?')
    player.reset()
    for _ in range(DISCOVERY_STEPS):
        actions = {}
        for name, agents in player.receive().items():
            if asking := [agent for agent in agents if not agent.done]:
                if name not in behaviours:
                    descriptions[name] = player.describe(name, asking[0])
                    behaviours[name] = Behaviour(**descriptions[name])
                bodies[name] = max(bodies.get(name, 0), len(asking))
                actions[name] = behaviours[name].split(behaviours[name].first_legal(asking))
        names = sorted(behaviours)
        try:
            owners = uncounted.assign(names)
        except SpecError as error:
            problem = error if names else problem
            player.step(actions)
        else:
            findings = [Finding(a, descriptions[name], bodies[name]) for a, name in zip(owners, names, strict=True)]
            _check_counts(findings, seating)
            return findings
    raise SpecError(f"after {DISCOVERY_STEPS} steps of the scene, {problem}")


def _check_counts(findings: list[Finding], seating: Seating) -> None:
    for a, count in seating.counts.items():
        if count not in (None, found := sum(finding.bodies for finding in findings if finding.a == a)):
            raise SpecError(
                f"body.num gives agent {a} {count} bodies here, but the scene starts it with {found}. "
                "Leave body.num out, and the scene decides."
            )
