"""What the stand-in player can play.

A scene has `behaviours`. `reset()` and `step(actions by id)` give the agents that report, each with its behaviour.
"""

import io
import itertools
import json
from pathlib import Path

import numpy as np
from PIL import Image

import slm_lab.env.unity  # noqa: F401  (makes mlagents_envs importable)

# isort: split
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import BrainParametersProto

from slm_lab.env.unity.demo import read_demo


def behaviour(name, continuous=0, branches=()):
    sizes = {"num_continuous_actions": continuous, "num_discrete_actions": len(branches)}
    return BrainParametersProto(brain_name=name, action_spec=sizes | {"discrete_branch_sizes": branches})


def vector(values):
    return {"shape": [len(values)], "float_data": {"data": values}}


def picture(height, width, channels):
    """Bytes that differ along every axis, channels last."""
    rows, columns, planes = np.indices((height, width, channels))
    return ((rows * 7 + columns * 3 + planes * 50) % 256).astype(np.uint8)


def camera(height, width, channels, first=False, png=True):
    """`picture` as a sensor sends it: floats, or one RGB image for each three channels."""
    pixels = picture(height, width, channels)
    laid_out = pixels.transpose(2, 0, 1) if first else pixels
    observation = {"shape": laid_out.shape, "dimension_properties": [1, 2, 2] if first else [2, 2, 1]}
    if not png:
        return observation | {"float_data": {"data": (laid_out.ravel() / 255).tolist()}}
    padding = -channels % 3
    mapping = [0, 0, 0] if channels == 1 else [*range(channels), *[-1] * padding]
    padded, file = np.pad(pixels, [(0, 0), (0, 0), (0, padding)], mode="edge"), io.BytesIO()
    for start in range(0, channels, 3):
        Image.fromarray(padded[..., start : start + 3]).save(file, "PNG")
    return observation | {
        "compression_type": 1,
        "compressed_data": file.getvalue(),
        "compressed_channel_mapping": mapping,
    }


class Platforms:
    """Balls on platforms that tilt about two axes. A step pays 0.1 and a fall -1, so the best return is 10."""

    STEPS = 100

    def __init__(self, rng, count):
        self.rng = rng
        self.tilt, self.position, self.velocity = np.zeros((3, count, 2))
        self.age = np.zeros(count, int)

    def restart(self, which):
        for part, spread in (self.tilt, 0.3), (self.position, 0.4), (self.velocity, 0.2):
            part[which] = self.rng.uniform(-spread, spread, part[which].shape)
        self.age[which] = 0

    def observe(self):
        return np.hstack([self.tilt, self.position, self.velocity, self.position**2])

    def advance(self, action):
        """Returns each ball's reward, whether it fell, and whether its time is up."""
        self.tilt[:] = np.clip(self.tilt + 0.4 * action, -1, 1)
        self.velocity += 0.2 * self.tilt
        self.position += 0.2 * self.velocity
        self.age += 1
        fell = (abs(self.position) > 1).any(axis=1)
        return np.where(fell, -1, 0.1), fell, ~fell & (self.age >= self.STEPS)


class Balance:
    """Twelve agents with the spaces of Unity's 3DBall. An id ends and restarts within one step."""

    NAME, COUNT = "3DBall?team=0", 12

    def __init__(self, rng, source):
        self.behaviours = {self.NAME: behaviour(self.NAME, continuous=2)}
        self.platforms = Platforms(rng, self.COUNT)

    def reset(self):
        self.platforms.restart(slice(None))
        return self._deciding(np.zeros(self.COUNT))

    def step(self, actions):
        action = np.array([actions[id].continuous_actions[:] for id in range(self.COUNT)])
        reward, fell, late = self.platforms.advance(action)
        ended, last = np.flatnonzero(fell | late).tolist(), self.platforms.observe()
        agents = [self._agent(id, last[id].tolist(), reward[id], done=True, max_step_reached=late[id]) for id in ended]
        if ended:
            self.platforms.restart(ended)
            reward[ended] = 0
        return agents + self._deciding(reward)

    def _deciding(self, reward):
        return [self._agent(id, seen, reward[id]) for id, seen in enumerate(self.platforms.observe().tolist())]

    def _agent(self, id, seen, reward, done=False, max_step_reached=False):
        flags = {"done": done, "max_step_reached": bool(max_step_reached)}
        return self.NAME, AgentInfoProto(id=id, reward=reward, observations=[vector(seen)], **flags)


class Teams:
    """Two teams of three. Each agent sees one of four cues, and has five turns at irregular times.

    Team 0 is paid 1 for naming the cue, and team 1 for naming the one after it. A wrong answer is always masked, and
    giving it crashes the player. A finished agent gets a group reward of 0.5, and comes back later under a new id.
    So the best return is 5.5, and chance gives 2.17.
    """

    NAMES, TURNS = ("Guess?team=0", "Guess?team=1"), 5

    def __init__(self, rng, source):
        self.behaviours = {name: behaviour(name, branches=[4]) for name in self.NAMES}
        self.rng, self.ids = rng, itertools.count(100)

    def reset(self):
        self.agents = [self._spawn(team, wait=0) for team in (0, 1) for _ in range(3)]
        return self.step({})

    def step(self, actions):
        reports = []
        for index in self.rng.permutation(len(self.agents)):
            agent = self.agents[index]
            if agent["id"] in actions:
                (answer,) = actions[agent["id"]].discrete_actions
                assert answer != agent["masked"], "a masked action was chosen"
                agent.update(reward=answer == agent["right"], turns=agent["turns"] + 1, wait=self.rng.integers(3))
            if agent["wait"]:
                agent["wait"] -= 1
                continue
            cue, done = self.rng.integers(4), agent["turns"] == self.TURNS
            agent["right"] = (cue + agent["team"]) % 4
            agent["masked"] = (agent["right"] + self.rng.integers(1, 4)) % 4
            info = AgentInfoProto(
                id=agent["id"],
                reward=float(agent["reward"]),
                done=done,
                group_id=agent["team"] + 1,
                group_reward=0.5 * done,
                observations=[vector(np.eye(4)[cue].tolist())],
                action_mask=(np.arange(4) == agent["masked"]).tolist(),
            )
            reports.append((self.NAMES[agent["team"]], info))
            if done:
                self.agents[index] = self._spawn(agent["team"], wait=self.rng.integers(3))
        return reports

    def _spawn(self, team, wait):
        return {"id": next(self.ids), "team": team, "wait": wait, "turns": 0, "reward": 0}


class Churn:
    """Four agents at a time. Each lives for two steps, is paid its id for each, and is replaced by a new id."""

    def __init__(self, rng, source):
        self.behaviours, self.rng = {"Mayfly": behaviour("Mayfly", continuous=1)}, rng

    def reset(self):
        self.t = 0
        return self._agents(0, paid=False)

    def step(self, actions):
        self.t += 1
        if self.t % 2:
            return self._agents(self.t // 2)
        return self._agents(self.t // 2, paid=False) + self._agents(self.t // 2 - 1, done=True)

    def _agents(self, generation, paid=True, done=False):
        ids = (4 * generation + self.rng.permutation(4)).tolist()
        return [
            ("Mayfly", AgentInfoProto(id=id, reward=id * paid, done=done, observations=[vector([id])])) for id in ids
        ]


class Script:
    """Plays a JSON file of `behaviours` and `steps`, from the start after each reset. Past the end nobody reports.

    A step lists agents: the fields of the message, with `of` for the behaviour, `see` for the vector (by default the
    id and the step) and `cameras` for more observations.
    """

    def __init__(self, rng, source):
        script = json.loads(Path(source).read_text())
        self.behaviours = {name: behaviour(name, **actions) for name, actions in script["behaviours"].items()}
        self.steps = [[self._agent(t, **agent) for agent in step] for t, step in enumerate(script["steps"])]

    def reset(self):
        self.remaining = iter(self.steps)
        return self.step({})

    def step(self, actions):
        return next(self.remaining, [])

    def _agent(self, t, id, of=None, see=None, cameras=(), **fields):
        observations = [*(camera(**sensor) for sensor in cameras), vector(see or [id, t])]
        return of or next(iter(self.behaviours)), AgentInfoProto(id=id, observations=observations, **fields)


class Replay(Script):
    """Sends the messages of a real recording, one a step, whatever the actions."""

    def __init__(self, rng, source):
        parameters, records = read_demo(Path(source))
        self.behaviours = {parameters.brain_name: parameters}
        self.steps = [[(parameters.brain_name, record.agent_info)] for record in records]
