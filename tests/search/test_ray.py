"""A real Ray, on loopback."""

import ipaddress
import os
import secrets
import socket
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from slm_lab.workers.local_ray import LocalNode
from tests.evolution.climber import climbing
from tests.search.support import hashes, rows, search, started, table, wait_for, without_report
from tests.support import blocks, session_of, write_spec

ray = pytest.importorskip("ray")


@pytest.fixture(autouse=True, scope="module")
def _own_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))  # or Ray would write one into the home folder
        # A lost node is noticed in a few seconds, and not in twenty.
        patch.setenv("RAY_health_check_initial_delay_ms", "0")
        patch.setenv("RAY_health_check_period_ms", "500")
        yield


def gated(gate, env="tests.search.envs:Gated", agent=None, **meta):
    meta = {"checkpoint_frequency": 50, "eval_frequency": 200, "eval_episodes": 2, "workers": 2} | meta
    return blocks("PPO", env, 400, agent=agent, meta=meta, num_envs=1, gate=str(gate), after=160)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return found


def once_stalled(gate, action):
    """A watcher. When two sessions have stalled and sent a later checkpoint, it acts on their workers' ids."""
    gate.mkdir()
    frames = {}

    def watch(job, update):
        frames.setdefault(job, []).append(update.progress.envs[0][1])
        if gate.exists() and sum(own[-1] > 162 for own in frames.values()) == 2:
            action([int(path.name) for path in gate.iterdir()])
            gate.rename(gate.with_name(secrets.token_hex(4)))

    return watch, frames


def went_back_to(frames):
    return [after for own in frames.values() for before, after in pairwise(own) if after < before]


def test_two_nodes_give_the_local_results_though_a_worker_and_a_node_are_lost(tmp_path, monkeypatch):
    """The nodes work in another folder, so they cannot reach the relative paths here."""
    for name in ("nodes", "driver"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "nodes")
    gate = tmp_path / "gate"
    with closing(LocalNode(1)) as head, closing(LocalNode(1, head.address)) as second, without_report():
        monkeypatch.chdir(tmp_path / "driver")
        session_of(gated(gate, seed=5, workers=1), "source").run()
        on_ray, start = {"executor": "ray", "ray_address": head.address}, {"init_from": "source"}

        def kill_worker(workers):
            worker = psutil.Process(workers[0])
            assert psutil.Process() in worker.parents()
            worker.kill()

        watch, frames = once_stalled(gate, kill_worker)
        remote = slm_lab.Trial(slm_lab.Spec.parse(gated(gate, agent=start, max_session=2, **on_ray)), "ray").run(watch)
        local = slm_lab.Trial(slm_lab.Spec.parse(gated(gate, agent=start, max_session=2, workers=1)), "local").run()
        assert went_back_to(frames) == [150] and hashes(remote) == hashes(local) and not ray.is_initialized()
        for session in range(2):
            assert rows("ray", session) == rows("local", session)
        longer = [
            slm_lab.Trial.resume(run, {"env.max_frame": 450, "meta.executor": "local", "meta.workers": 1}).run()
            for run in ("ray", "local")
        ]
        assert hashes(longer[0]) == hashes(longer[1]) != hashes(local)

        monkeypatch.setenv("RAY_ADDRESS", head.address)
        space = {"search": {"agent.algorithm.gamma__grid_search": [0.5, 0.7, 0.9]}}
        spec = slm_lab.Spec.parse(gated(gate, agent=start, leaders=0, executor="ray") | space)

        def lose_node(workers):
            processes = [psutil.Process(worker) for worker in workers]
            second.close()
            wait_for(lambda: len(alive(processes)) == 1)  # a worker outlives its node by a moment

        watch, frames = once_stalled(gate, lose_node)
        remote = slm_lab.Experiment(spec, "ray search").run(watch)
        local = search(gated(gate, agent=start, leaders=0) | space, "local search")
        assert went_back_to(frames) == [150] and hashes(remote) == hashes(local)
        assert table(Path("ray search")) == table(Path("local search"))

        monkeypatch.setattr("slm_lab.rollout.generations.Generations._play_here", None)  # all is played on the cluster
        remote = slm_lab.Trial(slm_lab.Spec.parse(climbing(num_envs=4, meta={"executor": "ray"})), "ray evolved").run()
    monkeypatch.undo()
    with without_report():
        assert hashes(remote) == hashes(session_of(climbing(num_envs=4), tmp_path / "evolved").run())
    assert not list((tmp_path / "nodes").iterdir())


def test_a_local_ray_finds_modules_keeps_to_loopback_and_dies_with_the_driver(tmp_path):
    (gate := tmp_path / "gate").mkdir()
    (tmp_path / "mine.py").write_text("from tests.search.envs import Gated\n")
    with started(write_spec(tmp_path, gated(gate, "mine:Gated", executor="ray")), "mine", "train", cwd=tmp_path) as run:
        wait_for(lambda: list(gate.iterdir()) or run.poll() is not None)
        family = alive([psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)])
        commands = " ".join(
            process.cmdline()[1] if process.name().startswith("python") else process.name() for process in family
        )
        ends = [end for process in family for own in process.net_connections() for end in (own.laddr, own.raddr) if end]
    assert "raylet" in commands and "dashboard.py" not in commands  # which would query cloud metadata servers
    assert ends and all(ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback for end in ends)
    wait_for(lambda: not alive(family), 30)


@pytest.mark.parametrize(("form", "message"), [("127.0.0.1:{}", "no Ray answers at"), ("127.0.0.1", "HOST:PORT")])
def test_a_wrong_address_is_refused(form, message, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        spec = blocks(meta={"executor": "ray", "ray_address": form.format(unused.getsockname()[1])})
        done = CliRunner().invoke(
            app, [str(write_spec(tmp_path, spec)), "mine", "train", "--out", str(tmp_path / "run")]
        )
    assert done.exit_code == 2 and "meta.ray_address" in done.stderr and message in done.stderr
    assert not (tmp_path / "run").exists()


def test_actors_that_use_a_gpu_spread_over_those_of_the_cluster(monkeypatch):
    from slm_lab.workers.cluster import Cluster

    class Seeing:
        def gpus(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

        def close(self):
            pass

    monkeypatch.setattr("slm_lab.workers.cluster.usable_cores", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    seen = []
    with closing(Cluster(Seeing, 2, 1, gpus=2)) as cluster:  # to Ray a GPU is a number, so none need be there
        for slot in range(2):
            cluster.submit(slot, "gpus")
        wait_for(lambda: seen.extend(cluster.answers(1)) or len(seen) == 2)
    assert sorted(gpus for _, gpus in seen) == ["0", "1"]


def test_a_lone_session_steps_its_copies_on_two_nodes_with_the_local_result(tmp_path):
    def trained(name, **meta):
        spec = blocks("PPO", "Waiting", 2000, meta=meta | {"eval_episodes": 1}, num_envs=4, info_keys=["pid"])
        return hashes(slm_lab.Trial(slm_lab.Spec.parse(spec), tmp_path / name).run())

    with closing(LocalNode(1)) as head, closing(LocalNode(1, head.address)), without_report():
        remote = trained("ray", executor="ray", ray_address=head.address, workers=4)
        assert remote == trained("local", workers=4)
    assert rows(tmp_path / "ray") == rows(tmp_path / "local")
    processes = set(slm_lab.load_run(tmp_path / "ray", "episodes")[0, 0, 0].pid)
    assert len(processes) == 4 and os.getpid() not in processes


def test_a_callback_on_ray_gives_the_local_result(tmp_path):
    for executor in ("ray", "local"):
        meta = {"callbacks": [{"name": "tests.api.tasks:Raise"}], "max_session": 2, "workers": 2, "executor": executor}
        spec = blocks("Random", "tests.api.tasks:Wage", 80, meta=meta | {"eval_episodes": 1})
        with without_report():
            slm_lab.Trial(slm_lab.Spec.parse(spec), tmp_path / executor).run()
    assert rows(tmp_path / "ray") == rows(tmp_path / "local")
    assert slm_lab.load_run(tmp_path / "ray", "train", session=1)[0, 0, 0].heard.max() == 20
