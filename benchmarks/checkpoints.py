"""What default checkpoints cost DQN on Pong, with a full replay of a million frames.

python benchmarks/checkpoints.py [--size 1000000] [--seconds 95]

It needs about 9 GB of memory and of disk. The replay is filled by repeating real transitions, which takes seconds and
not half an hour. Training then runs as usual, and the second checkpoint onwards is timed.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from lab import print_table

import slm_lab
from slm_lab.experiment.session.training import Training


def fill(session: slm_lab.Session, size: int) -> None:
    """Play 1,000 ticks again and again into the replay, each time with a mark, so that no two parts are alike."""
    memory, [group], blocks = session.algorithms[0].memory, session.aeb_space.groups, []
    assert memory is not None
    for _ in range(1000):
        session.loop.tick()
        assert group.transitions
        blocks.append({name: column.copy() for name, column in group.transitions.items()})
    for repeat in range(size // (1000 * len(group.rows)) + 1):
        for block in blocks:
            block["next_state"].reshape(len(group.rows), -1)[:, -2:] = divmod(repeat, 256)
            memory.add(block)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=95)
    arguments = parser.parse_args()
    agent = {"algorithm": {"name": "DQN"}, "memory": {"max_size": arguments.size, "batch_size": 32}}
    env = {"name": "ALE/Pong-v5", "num_envs": 4, "max_frame": 10**7}
    session = slm_lab.Session(
        slm_lab.Spec.parse(
            {"agent": agent, "env": env, "meta": {"seed": 0, "eval_frequency": None, "defaults": "classic"}}
        )
    )
    with tempfile.TemporaryDirectory(dir=".") as folder:
        training, costs = Training(session, Path(folder)), []
        save, write = training._save, training.checkpoints._write

        def timed_save() -> None:
            started = time.perf_counter()
            save()
            costs.append(time.perf_counter() - started)

        def timed_write(*given: object) -> None:
            started, used = time.perf_counter(), time.thread_time()
            write(*given)  # type: ignore[arg-type]
            writes.append((time.perf_counter() - started, time.thread_time() - used))

        steps, writes = training.steps(), list[tuple[float, float]]()
        next(steps)
        empty = psutil.Process().memory_info().rss
        fill(session, arguments.size)
        replay = psutil.Process().memory_info().rss - empty
        save()
        training.checkpoints.wait()
        training._save, training.checkpoints._write = timed_save, timed_write  # type: ignore[method-assign]
        training._saved_at = started = time.monotonic()
        frame = session.clocks[0].frame
        while time.monotonic() - started < arguments.seconds:
            next(steps)
        training.checkpoints.wait()
        fps = (session.clocks[0].frame - frame) / (time.monotonic() - started)
        steps.close()
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
    stall, (background, processor) = np.mean(costs), np.mean(writes, axis=0)
    row = {
        "Replay": f"{len(session.algorithms[0].memory or ()):,} frames",
        "In memory": f"{replay / 1e9:.1f} GB",
        "The process at most": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB",
        "On disk": f"{size / 1e9:.1f} GB",
        "Frames/s": f"{fps:,.0f}",
        "Training waits": f"{stall:.2f} s",
        "Writing beside it": f"{background:.2f} s, {processor:.2f} s of it on a core",
        "Waiting and core time, of 90 s": f"**{(stall + processor) / 90:.1%}**",
    }
    print_table([row])


if __name__ == "__main__":
    main()
