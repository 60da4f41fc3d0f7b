"""Environments whose return is set by their arguments, so that a search's results are known."""

import errno
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import torch

from tests.envs import Counter


class Paying(Counter):
    """Episodes of one step, which pay `pay` plus `noise` times a number that the seed decides."""

    def __init__(self, pay=0.0, noise=0.0, fault=None, **_):
        super().__init__(length=1)
        self.pay, self.noise, self.fault, self.steps = pay, noise, fault, 0

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        self.steps += 1
        fault = self.fault if self.steps > 12 else None
        if fault == "exit":
            os._exit(3)
        if fault == "raise":
            raise ZeroDivisionError("the physics broke")
        reward = float("nan") if fault == "nan" else self.pay + self.noise * self.np_random.normal()
        return (
            observation,
            reward,
            *ends,
            {"cost": 10 * self.pay, "pid": os.getpid(), "threads": torch.get_num_threads()},
        )


def hill(x=0.0, shape="flat"):
    return Paying(-((x - 0.3) ** 2) + (shape == "peak"))


class Gated(Counter):
    """Pays `pay` for the right action. If that equals `stall`, it crawls `after` some steps while `gate` is a folder.

    It then leaves a file there, named by its process id.
    """

    def __init__(self, gate, after, pay=1, stall=1):
        super().__init__()
        self.gate, self.after, self.pay, self.stall, self.steps = Path(gate), after, pay, stall, 0

    def step(self, action):
        self.steps += 1
        if self.steps > self.after and self.pay == self.stall and self.gate.exists():
            with suppress(FileNotFoundError):
                (self.gate / str(os.getpid())).touch()
            time.sleep(0.1)
        observation, _, *rest = super().step(action)
        return observation, self.pay * float(action == self.t % 2), *rest


class FirstFails(Counter):
    """Of all its copies, in any process, only the first to take a step raises."""

    def __init__(self, claim):
        super().__init__()
        self.claim = Path(claim)

    def step(self, action):
        with suppress(FileExistsError):
            self.claim.mkdir()
            raise ZeroDivisionError("the physics broke")
        return super().step(action)


class Keyed(Paying):
    def __init__(self, api_key):
        super().__init__(len(api_key))


class Starved(Paying):
    """With this `pay`, it meets a fault of the machine while the file `sign` exists."""

    def __init__(self, sign, kind, pay=0):
        super().__init__(pay)
        self.sign, self.kind = Path(sign), kind

    def step(self, action):
        if self.pay == 2 and self.steps > 12 and self.sign.exists():
            if self.kind == "worker":
                os.kill(os.getpid(), signal.SIGKILL)
            raise MemoryError if self.kind == "memory" else OSError(errno.ENOSPC, "No space left on device")
        return super().step(action)
