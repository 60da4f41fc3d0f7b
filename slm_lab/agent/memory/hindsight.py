"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495)."""

from typing import Any

import numba
import numpy as np

from slm_lab.agent.context import Context
from slm_lab.agent.memory.replay import Replay, ReplaySettings
from slm_lab.agent.normalize import scaled_reward
from slm_lab.space.goals import ACHIEVED, DESIRED, GoalRules, goal_parts
from slm_lab.space.group import Group
from slm_lab.space.rows import Columns
from slm_lab.spec.errors import RunError, SpecError
from slm_lab.spec.settings import Fraction

_CHECKED = 1000  # transitions whose rewards are compared with `compute_reward`
_TOLERATED = 0.01  # the share of those that may differ, as a goal that is rounded to float32 can cross a threshold


class HindsightSettings(ReplaySettings):
    relabel_fraction: Fraction = 0.8
    """The share of each batch whose goal is replaced by one that was achieved later in the same episode."""


@numba.njit
def later_slots(successor: np.ndarray, slots: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """For each slot, the one that lies a fraction of the way through the steps from it to its episode's latest."""
    found = slots.copy()
    for index in range(len(slots)):
        steps, slot = 0, slots[index]
        while slot >= 0:
            steps, slot = steps + 1, successor[slot]
        for _ in range(int(fractions[index] * steps)):
            found[index] = successor[found[index]]
    return found


class HindsightReplay(Replay):
    """Replays a transition as if its goal had been one that the agent went on to achieve."""

    Settings = HindsightSettings
    settings: HindsightSettings
    relabels_goals = follows_episodes = True
    samples_evenly = False  # its goals are not those of the data
    transient = ("checked", "_rules")

    def __init__(self, settings: HindsightSettings, context: Context) -> None:
        super().__init__(settings, context)
        first = context.groups[0]
        if not (parts := goal_parts(context.states)):
            needs = f'a Dict observation whose "{ACHIEVED}" and "{DESIRED}" are arrays or choices of one shape and type'
            raise SpecError(f"HindsightReplay needs {needs}, but {first.env_name} has {context.states.space}", "name")
        self._achieved, self._desired = parts
        self._source, self._goal = (context.states.stored_entries(part) for part in parts)
        self._rules = {} if context.is_playback else {group.e: _rules_of(group) for group in context.groups}
        self._env_of_row = np.concatenate([np.full(context.rows_in(group), group.e) for group in context.groups])
        self.checked = False

    def states_to_learn_from(self, states: np.ndarray) -> np.ndarray:
        """A desired goal that never varies would otherwise be scaled out of all proportion once it is replaced."""
        relabelled = states.copy()
        relabelled[..., self._goal] = states[..., self._source]
        return np.concatenate([states, relabelled])

    def sample(self) -> Columns:
        if not self.checked:
            self._check_rewards()
        return super().sample()

    def read(self, slots: np.ndarray) -> Columns:
        """The slots are in random order, so the first of them are relabelled."""
        batch, count = super().read(slots), round(self.settings.relabel_fraction * len(slots))
        if not count:
            return batch
        relabelled = {name: column[:count] for name, column in batch.items()}  # views, which change the batch
        ended = np.flatnonzero(relabelled["terminated"])
        by_own_goal = self._judge("terminated", relabelled["next_state"][ended], relabelled["row"][ended])
        later = later_slots(self.successor, slots[:count], self.rng.random(count))
        reached = self.frames.read(later, later)["next_state"] if self.frames else self.columns["next_state"][later]
        goal = reached[:, -1:, self._source] if reached.ndim == 3 else reached[:, self._source]
        relabelled["state"][..., self._goal] = relabelled["next_state"][..., self._goal] = goal

        relabelled["reward"][:] = self._judge("reward", relabelled["next_state"], relabelled["row"])
        relabelled["terminated"][ended[by_own_goal > 0]] = False  # any other end, such as a fall, stays one
        relabelled["terminated"] |= self._judge("terminated", relabelled["next_state"], relabelled["row"]) > 0
        return batch

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"checked": self.checked}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.checked = state["checked"]

    def _judge(self, what: str, next_states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The "reward" for reaching these states, or whether each is "terminated", by its own environment's rules."""
        codec, found = self.context.states, np.zeros(len(rows))
        newest = next_states[:, -1] if next_states.ndim == 3 else next_states
        achieved, desired = (codec.values_of(part, newest) for part in (self._achieved, self._desired))
        for e, rules in self._rules.items():
            chosen = self._env_of_row[rows] == e if len(self._rules) > 1 else slice(None)
            if what == "reward":
                reward = rules.reward(achieved[chosen], desired[chosen])
                found[chosen] = scaled_reward(reward, self.context.envs[e].reward_scale)
            elif rules.terminated:
                found[chosen] = rules.terminated(achieved[chosen], desired[chosen])
        return found

    def _check_rewards(self) -> None:
        """Rewards that are worked out in hindsight must mean the same as those that were paid."""
        stored = super().read(np.arange(max(self.added - min(_CHECKED, len(self)), 0), self.added) % self.capacity)
        computed = self._judge("reward", stored["next_state"], stored["row"])
        wrong = np.flatnonzero(~np.isclose(computed, stored["reward"], rtol=1e-3, atol=1e-4))
        if len(wrong) > 1 + _TOLERATED * len(computed):
            raise RunError(
                f"{self.context.locate()}: a step paid {stored['reward'][wrong[0]]:g}, but compute_reward gives "
                f"{computed[wrong[0]]:g} for its goals. HindsightReplay needs the two to agree, so a wrapper that "
                "changes rewards or goals needs a compute_reward of its own."
            )
        self.checked = True


def _rules_of(group: Group) -> GoalRules:
    if not (rules := group.find_goal_rules and group.find_goal_rules()):
        needs = "a Gymnasium environment with a method compute_reward(achieved_goal, desired_goal, info)"
        raise SpecError(f"HindsightReplay needs {needs}, and {group.env_name} is none", "name")
    return rules
