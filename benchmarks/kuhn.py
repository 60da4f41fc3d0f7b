"""How exploitable a league's average strategy is in Kuhn poker, by an exact best response.

python benchmarks/kuhn.py [--seeds 3]

Exploitability is what a best response wins in a hand, as the mean of the two seats. At an equilibrium it is 0.
"""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from gymnasium import spaces
from lab import print_table
from pettingzoo import AECEnv

import slm_lab
from slm_lab.rollout.policy import Policy

# A history is the moves so far. `p` checks or folds, and `b` bets or calls.
MOVES, TURNS, CARDS = "pb", ("", "p", "b", "pb"), range(3)
Strategy = Mapping[tuple[int, str], np.ndarray]  # the chance of each move, by the player's card and the history

SPEC: dict[str, Any] = {
    "agent": {
        "league": {"size": 64},
        "algorithm": {
            "name": "PPO",
            "time_horizon": 4,
            "training_epoch": 2,
            "noise_color": 0,
            "entropy_coef_spec": {"start_val": 0.12, "end_val": 0.05},  # it damps the cycles of self-play
        },
    },
    "env": {"kind": "pettingzoo", "name": "kuhn:KuhnPoker", "num_envs": 128, "max_frame": 800_000},
    "meta": {"compile": False, "eval_frequency": None},
}


def winnings(cards: Sequence[int], history: str) -> int:
    """The first player's, at the end of a hand."""
    if history.endswith("bp"):
        return 1 if history == "bp" else -1
    return (2 if "b" in history else 1) * (1 if cards[0] > cards[1] else -1)


def observation_of(card: int, history: str) -> int:
    return card * len(TURNS) + TURNS.index(history)


class KuhnPoker(AECEnv):
    """Each player stakes 1, gets one of three cards, and may bet 1 more (Kuhn 1950)."""

    metadata, possible_agents = {}, ["first", "second"]
    observations, actions = spaces.Discrete(len(CARDS) * len(TURNS)), spaces.Discrete(len(MOVES))

    def observation_space(self, seat: str) -> spaces.Space:
        return self.observations

    def action_space(self, seat: str) -> spaces.Space:
        return self.actions

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.cards, self.history = self.rng.permutation(len(CARDS)).tolist(), ""
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {seat: {} for seat in self.agents}

    def observe(self, seat: str) -> int:
        card = self.cards[self.possible_agents.index(seat)]
        return observation_of(card, self.history if self.history in TURNS else "")

    def step(self, action: int | None) -> None:
        if action is None:
            self._was_dead_step(action)
            return
        self.history += MOVES[action]
        self.agent_selection = self.possible_agents[len(self.history) % 2]
        if self.history not in TURNS:
            won = winnings(self.cards, self.history)
            self.rewards, self.terminations = {"first": won, "second": -won}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def best_response(strategy: Strategy, player: int) -> float:
    """What the best answer to the other player's strategy wins in a hand."""

    def value(card: int, history: str, chances: dict[int, float]) -> float:
        """`chances` are those of each card that the other may hold, and of the other's moves so far with it."""
        if history not in TURNS:
            hands = {other: (card, other) if player == 0 else (other, card) for other in chances}
            return (1, -1)[player] * sum(chance * winnings(hands[other], history) for other, chance in chances.items())
        if len(history) % 2 == player:
            return max(value(card, history + move, chances) for move in MOVES)
        return sum(
            value(card, history + move, {other: p * strategy[other, history][index] for other, p in chances.items()})
            for index, move in enumerate(MOVES)
        )

    deals = list(permutations(CARDS, 2))
    return sum(value(card, "", {other: 1 / len(deals) for own, other in deals if own == card}) for card in CARDS)


def exploitability(strategy: Strategy) -> float:
    return (best_response(strategy, 0) + best_response(strategy, 1)) / 2


def average(members: Sequence[Strategy]) -> Strategy:
    """It plays as a member does that is drawn before each hand. So a member counts as often as it reaches a turn."""
    mixed = {}
    for card, history in members[0]:
        reach = [member[card, ""][MOVES.index("p")] if history == "pb" else 1.0 for member in members]
        mixed[card, history] = np.average([member[card, history] for member in members], 0, reach)
    return mixed


def strategy_of(saved: dict[str, Any]) -> Strategy:
    seats = [Policy(saved, saved["groups"][0], index) for index in range(2)]
    return {
        (card, history): seats[len(history) % 2].probabilities(observation_of(card, history)).astype(np.float64)
        for card in CARDS
        for history in TURNS
    }


def measure(overrides: Mapping[str, Any]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as out:
        session = slm_lab.Session(slm_lab.make_spec(SPEC, overrides=overrides), out)
        session.run()
    pool = session.leagues[0].pool
    members = [strategy_of(pool.opponent(True, member["weights"]).agents[0]) for member in pool.members]
    last = strategy_of(pool.opponent(True).agents[0])
    return {"League's average": f"{exploitability(average(members)):.3f}", "Last policy": f"{exploitability(last):.3f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    print_table([{"Seed": str(seed)} | measure({"meta.seed": seed}) for seed in range(parser.parse_args().seeds)])


if __name__ == "__main__":
    main()
