"""One player or editor, from its launch to its end."""

import atexit
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel import DefaultTrainingAnalyticsSideChannel
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel

from slm_lab.env.unity.behaviour import describe
from slm_lab.env.unity.process import PlayerProcess, find_player
from slm_lab.env.unity.server import HOST, PlayerLost, Server
from slm_lab.env.unity.settings import Sampler, UnitySettings
from slm_lab.space.seeds import derive_seed
from slm_lab.spec.credentials import with_variables
from slm_lab.spec.errors import RunError

log = logging.getLogger(__name__)

_QUIT_SECONDS = 5.0
# Training has the settings of Unity's own trainer. A fixed capture rate would detach the game from the clock.
_TRAINING = {"width": 84, "height": 84, "target_frame_rate": -1, "capture_frame_rate": 60}
_WATCHING = {"width": 1280, "height": 720, "target_frame_rate": 60, "capture_frame_rate": 0, "time_scale": 1.0}

Report = dict[str, Any]  # for each behaviour, its agents' AgentInfoProto messages


class _Protocol(UnityEnvironment):
    """A `UnityEnvironment` on the lab's server. It shakes hands and writes the messages that go to the player."""

    def __init__(self, server: Server, seed: int, channels: list[Any], num_areas: int) -> None:
        self._server = server
        try:
            # Given an analytics channel, it does not fill one of its own with facts about this machine.
            channels = [*channels, DefaultTrainingAnalyticsSideChannel()]
            super().__init__(None, 0, server.port, seed, side_channels=channels, num_areas=num_areas)
        finally:
            atexit.unregister(self._close)

    def reset_input(self) -> Any:
        return self._generate_reset_input()

    def step_input(self, actions: Mapping[str, tuple[Any, Any]]) -> Any:
        # It reads only the number of deciding agents from its record of the last step.
        self._env_state = actions
        return self._generate_step_input({name: ActionTuple(*parts) for name, parts in actions.items()})

    def _get_communicator(self, *_: object) -> Server:
        return self._server

    def _send_academy_parameters(self, parameters: Any) -> Any:
        """The handshake takes two calls. The version is checked between them, in case the player hangs up."""
        greeting = self._server.receive("before it connected")
        self._server.send({"rl_initialization_input": parameters})
        player = greeting.rl_initialization_output
        if not self._check_communication_compatibility(player.communication_version, self.API_VERSION, ""):
            raise PlayerLost(
                f"speaks version {player.communication_version} of the ML-Agents protocol, and the lab "
                f"{self.API_VERSION}. The first numbers must match: build it with a com.unity.ml-agents that does"
            )
        self._server.receive("in the middle of the handshake")
        return greeting


class Player:
    """Starts at once. The first `reset` waits for it, so that several can start side by side.

    Call `receive` after each `reset` or `step`. A player that is `shown` has graphics, and runs at normal speed.
    """

    def __init__(self, settings: UnitySettings, seed: int, shown: bool) -> None:
        self.settings, self._seed, self._shown = settings, seed, shown
        self._behaviours: dict[str, Any] = {}  # the BrainParametersProto of each, which a player sends only once
        self._protocol: _Protocol | None = None
        self._process: PlayerProcess | None = None
        self._busy = False  # it has not answered the latest command
        self._closed = False
        self._playing: set[int] = set()  # the ids of the agents that have an open episode
        self._interrupted: set[int] = set()  # those that had one at a reset, and have not reported since
        executable = None if settings.exclusive else find_player(settings.name)
        self._server = Server(0 if executable else settings.port, settings.timeout, self._ending)
        self.port = self._server.port
        if executable:
            self._launch(executable)
        else:
            log.warning("Press Play in the Unity editor. The lab is waiting for it on %s:%d.", HOST, self.port)

    def reset(self) -> None:
        """A reward waits for its agent's next report, and a reset brings no closing one. So it may arrive afterwards.

        It belongs to the episode which the reset has ended. Unity's own trainer drops it too.
        """
        self._interrupted, self._playing = self._interrupted | self._playing, set()
        with self._explaining():
            if not self._protocol:
                self._protocol = _Protocol(self._server, self._seed, self._channels(), self.settings.num_areas)
        self._send(self._protocol.reset_input(), "during a reset")

    def step(self, actions: Mapping[str, tuple[Any, Any]]) -> None:
        """For each behaviour, the continuous and the discrete actions, in the order in which its agents asked."""
        assert self._protocol
        self._send(self._protocol.step_input(actions), "during a step")

    def receive(self) -> Report:
        with self._explaining():
            output = self._server.receive(self._when)
        self._busy = False
        for behaviour in output.rl_initialization_output.brain_parameters:
            self._behaviours[behaviour.brain_name] = behaviour
        agents = output.rl_output.agentInfos
        report = {name: agents[name].value for name in sorted(agents) if agents[name].value}
        for agent in (agent for of_behaviour in report.values() for agent in of_behaviour):
            if agent.id in self._interrupted:
                self._interrupted.remove(agent.id)
                agent.reward = agent.group_reward = 0
            (self._playing.discard if agent.done else self._playing.add)(agent.id)
        return report

    def describe(self, name: str, agent: Any) -> dict[str, Any]:
        """The arguments of the Behaviour of an agent that has reported."""
        if name not in self._behaviours:
            raise RunError(f"the player sent agents of {name}, but never that behaviour's parameters")
        return describe(self._behaviours[name], agent)

    def close(self, patience: float = _QUIT_SECONDS) -> None:
        if self._closed:
            return
        self._closed = True
        try:
            self._server.close()
        finally:
            if self._process:
                self._process.close(patience if self._protocol and not self._busy else 0)

    def _send(self, inputs: Any, when: str) -> None:
        self._busy, self._when = True, when
        self._server.send(inputs)

    def _launch(self, executable: Path) -> None:
        headless = [] if self._shown or self.settings.graphics else ["-nographics", "-batchmode"]
        try:
            self._process = PlayerProcess(
                executable, [*headless, "--mlagents-port", str(self.port), *with_variables(self.settings.args, "args")]
            )
        except BaseException:
            self.close()
            raise

    def _channels(self) -> list[Any]:
        """The engine's configuration and the environment parameters. They travel with the first reset."""
        engine, parameters = EngineConfigurationChannel(), EnvironmentParametersChannel()
        engine.set_configuration_parameters(
            **(_WATCHING if self._shown else _TRAINING | {"time_scale": self.settings.time_scale})
        )
        for key, value in self.settings.parameters.items():
            if not isinstance(value, Sampler):
                parameters.set_float_parameter(key, value)
            elif value.uniform:
                parameters.set_uniform_sampler_parameters(key, *value.uniform, derive_seed(self._seed, key))
            elif value.gaussian:
                parameters.set_gaussian_sampler_parameters(key, *value.gaussian, derive_seed(self._seed, key))
        return [engine, parameters]

    def _ending(self) -> str | None:
        return self._process.ending() if self._process else None

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except PlayerLost as error:
            if self._process:
                message = f"the player {error}. {self._process.log_tail()}"
            else:
                message = f"the editor {error}. Its Console window may say why."
            self.close(patience=0)
            raise RunError(message) from None
