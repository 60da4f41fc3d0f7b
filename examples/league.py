"""Learn your own two-player game against a league of earlier selves, and score the result against random play.

It needs the pettingzoo extra. The manual's page is docs/games.md.
"""

import gymnasium
import pettingzoo

import slm_lab


class Nim(pettingzoo.AECEnv):
    """Two players take turns to remove 1 to 3 of 10 sticks. Whoever takes the last stick wins."""

    metadata = {"name": "nim"}
    possible_agents = ["first", "second"]

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(11)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(3)

    def observe(self, agent):
        return self.sticks

    def reset(self, seed=None, options=None):
        self.sticks, self.agents, self.agent_selection = 10, list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            self._was_dead_step(action)
            return
        self.agent_selection = rival = "second" if player == "first" else "first"
        self.sticks = max(self.sticks - (action + 1), 0)
        if self.sticks == 0:
            self.rewards, self.terminations = {player: 1, rival: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


run = slm_lab.train(Nim, frames=4000, seed=0, overrides={"agent.league": {"size": 4}})

games = run.evaluate(episodes=50)  # 50 games in each seat, against random play
print("Mean return by seat, from -1 to 1:", games.groupby("b").total_reward.mean().tolist())
policy = run.load_policy(body="first")
taken = {sticks: policy.act(sticks) + 1 for sticks in (2, 3, 5, 6, 7, 10)}
print("Sticks taken, by sticks left:", taken)
