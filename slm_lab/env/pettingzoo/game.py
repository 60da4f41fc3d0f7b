"""One copy of a PettingZoo environment. Both of its APIs give the same kind of news."""

import copy
import inspect
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from pettingzoo import AECEnv, ParallelEnv

from slm_lab.env.info import MASK_METHOD, naming_reset_arguments
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.errors import RunError


class News(NamedTuple):
    """A seat is due to act on `observation`, or its episode has ended there."""

    seat: Hashable
    observation: Any  # None if the seat left without one
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    mask: Any = None  # what the environment's `action_masks` gives for the seat


class Game:
    """`due` is the news of the seats that are to act. When it is empty, the game is over."""

    def __init__(self, env: Any, max_t: int | None, asks_for_masks: bool) -> None:
        self.env, self._max_t = env, max_t
        self._mask_holder = _mask_holder(env) if asks_for_masks else None
        self.due: list[News] = []
        self._t = 0

    def begin(self, seed: int | None = None) -> None:
        self._t = 0
        with naming_reset_arguments():
            self._reset(seed)
        self._ask_for_masks()
        if not self.due:
            raise RunError("no seat can act after a reset")
        for index, seat in enumerate(self.env.agents if seed is not None else ()):
            self.env.action_space(seat).seed(derive_seed(seed or 0, "space", index))  # `reset` does not

    def step(self, actions: list[Any]) -> list[News]:
        """Play an action for each of `due`. Returns the news of the seats whose episodes have ended."""
        ended = self._step(actions)
        self._t += 1
        if self._t == self._max_t:
            ended += [news._replace(truncated=True) for news in self._seated()]
            self.due = []
        self._ask_for_masks()
        return ended

    def _ask_for_masks(self) -> None:
        """`action_masks` may take a seat, give a dict of all seats' masks, or give the mask for the current turn."""
        if self._mask_holder is None or not self.due:
            return
        found = getattr(self._mask_holder, MASK_METHOD)
        if callable(found) and inspect.signature(found).parameters:
            masks = [found(news.seat) for news in self.due]
        else:
            found = found() if callable(found) else found
            by_seat = isinstance(found, Mapping) and self.due[0].seat in found
            masks = [found[news.seat] if by_seat else found for news in self.due]
        self.due = [news._replace(mask=mask) for news, mask in zip(self.due, masks, strict=True)]

    def _reset(self, seed: int | None) -> None:
        raise NotImplementedError

    def _step(self, actions: list[Any]) -> list[News]:
        raise NotImplementedError

    def _seated(self) -> list[News]:
        """The news of every seat that is still in the game."""
        return self.due


class ParallelGame(Game):
    def _reset(self, seed: int | None) -> None:
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise RunError("reset should return (observations, infos)")
        observations, infos = result
        self._gone: set[Hashable] = set()  # seats that have ended, but that `agents` still lists
        self.due = [
            News(seat, _of(observations, seat), 0.0, False, False, infos.get(seat, {})) for seat in self.env.agents
        ]

    def _step(self, actions: list[Any]) -> list[News]:
        chosen = {news.seat: action for news, action in zip(self.due, actions, strict=True)}
        result = self.env.step(chosen)
        if len(result) != 5:
            raise RunError("step should return five values: observations, rewards, terminations, truncations and infos")
        observations, rewards, terminations, truncations, infos = result
        listed = dict.fromkeys(self.env.agents)
        self._gone &= listed.keys()
        ended, self.due = [], []
        for seat in chosen | listed:
            terminated, truncated = terminations.get(seat, False), truncations.get(seat, False)
            truncated = truncated or not (terminated or seat in listed)  # it has left without a word
            reward, info = rewards.get(seat, 0.0), infos.get(seat, {})
            if terminated or truncated:
                if seat in chosen:
                    ended.append(News(seat, observations.get(seat), reward, terminated, truncated, info))
                    self._gone.add(seat)
            elif seat not in self._gone or seat in observations:
                self._gone.discard(seat)
                self.due.append(News(seat, _of(observations, seat), reward, False, False, info))
        return ended


class TurnGame(Game):
    """A seat hears of its rewards when its turn comes, with those that it earned on others' turns."""

    def _reset(self, seed: int | None) -> None:
        self.env.reset(seed=seed)
        self._playing: dict[Hashable, None] = {}  # seats that have had a turn, and have not ended
        self._next_turn()

    def _step(self, actions: list[Any]) -> list[News]:
        self.env.step(actions[0])
        return self._next_turn()

    def _next_turn(self) -> list[News]:
        env, self.due = self.env, []
        ended: list[News] = []
        while env.agents and not self.due:
            news = News(env.agent_selection, *env.last())
            if not (news.terminated or news.truncated):
                self.due, self._playing[news.seat] = [news], None
                continue
            if any(news.seat == other.seat for other in ended):
                raise RunError(f"{news.seat} has ended, but step(None) does not remove it from `agents`")
            ended.append(news._replace(observation=copy.deepcopy(news.observation)))
            self._playing.pop(news.seat, None)
            env.step(None)
        for seat in sorted(self._playing.keys() - env.agents, key=str):  # it has left without a word
            del self._playing[seat]
            ended.append(News(seat, None, 0.0, False, True, {}))
        return ended

    def _seated(self) -> list[News]:
        env = self.env
        return [
            News(seat, env.observe(seat), env._cumulative_rewards[seat], env.terminations[seat], False, env.infos[seat])
            for seat in env.agents
        ]


def new_game(env: Any, max_t: int | None, asks_for_masks: bool) -> Game:
    return (ParallelGame if isinstance(env, ParallelEnv) else TurnGame)(env, max_t, asks_for_masks)


def _mask_holder(env: Any) -> Any:
    """The outermost wrapper that has `action_masks`, or else the environment itself if that has."""
    while env is not None and not (hasattr(type(env), MASK_METHOD) or MASK_METHOD in vars(env)):
        inner = vars(env).get("env", vars(env).get("aec_env"))
        env = inner if isinstance(inner, AECEnv | ParallelEnv) else None
    return env


def _of(observations: dict[Hashable, Any], seat: Hashable) -> Any:
    if seat not in observations:
        raise RunError(f"{seat} is in `agents`, but has no observation")
    return observations[seat]
