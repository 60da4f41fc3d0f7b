"""Every shipped spec goes through every mode that suits it, briefly, with two seeds on two workers."""

import json
import os

import pytest
from typer.testing import CliRunner

from slm_lab.cli.main import app
from slm_lab.experiment.runs.runner import RemoteRunner
from slm_lab.rollout import baseline
from slm_lab.spec.files import read_spec_file, shipped_folder
from slm_lab.workers.executor import Processes
from tests.support import ROOT, game, record, session_of

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
SHIPPED = {
    f"{path.stem}-{name}": (path.name, name, blocks)
    for path in sorted(shipped_folder().glob("*.json"))
    for name, blocks in read_spec_file(path).items()
}
ECOLOGY_FRAMES, FRAMES, EPISODE_STEPS = 3, 24, 4


class KeptProcesses(Processes):
    """Two workers for all runs: each takes longer to start than a run here takes."""

    def close(self):
        pass


def runner_with_a_short_baseline():
    baseline._EPISODES = baseline._ROUND = 1  # each of an Atari game's loads its ROM
    return RemoteRunner()


@pytest.fixture(scope="module")
def workers():
    executor = KeptProcesses(runner_with_a_short_baseline, 2)
    yield executor
    Processes.close(executor)


def listed(block):
    return block if isinstance(block, list) else [block]


def briefly(blocks, frames):
    """Overrides that shrink a spec's budget, and nothing of its layout."""
    envs, algorithm = listed(blocks["env"]), listed(blocks["agent"])[0]["algorithm"]
    changes = {"meta.seed": 0, "meta.max_session": 2, "meta.workers": 2, "meta.threads": 1, "meta.compile": False}
    if envs[0].get("kind") == "ecology":
        return changes | {"env.max_frame": frames, "env.num_agents": min(envs[0].get("num_agents", 5), 10)}
    changes |= {"meta.eval_frequency": None, "meta.eval_episodes": 1, "meta.final_eval_episodes": 1}
    for e, env in enumerate(envs):
        changes |= {f"env.{e}.max_frame": frames, f"env.{e}.max_t": EPISODE_STEPS}
        changes |= {f"env.{e}.max_generation": None} if "max_generation" in env else {}
        changes |= {f"env.{e}.num_envs": 2} if env.get("num_envs", 1) > 2 else {}
    if algorithm["name"] in ("TPG", "NES"):
        size = {"rescale_popsize": 0.4} if "rescale_popsize" in algorithm else {"population": 6}
        changes |= {f"agent.algorithm.{key}": value for key, value in (size | {"episodes": 1}).items()}
    return changes


def needs(name, blocks, folder):
    """The variables and overrides that stand in for a player, an opponent or a dataset."""
    if listed(blocks["env"])[0].get("kind") == "unity":
        from tests.unity.support import Stage

        stage = Stage(folder)
        camera = {"id": 0, "cameras": [{"height": 36, "width": 36, "channels": 3}], "action_mask": [False] * 5}
        env = stage.script([[camera]] * 9, {"Grid": {"branches": [5]}}) if name == "ppo_gridworld" else stage.env()
        return ["--var", f"player={env['name']}"], {"env.args": env["args"]}
    if name == "ppo_against_frozen":
        session_of(game("PPO", "classic/tictactoe-v3", 5, meta={"eval_episodes": 1}), folder / "opponent").run()
        return ["--var", f"opponent={folder / 'opponent'}"], {}
    if "dataset" in listed(blocks["agent"])[0].get("memory", {}):
        return ["--var", f"dataset={record(folder / 'dataset', blocks['env']['name'], episodes=1)}"], {}
    return [], {}


def sets(changes):
    return [word for path, value in changes.items() for word in ("--set", f"{path}={json.dumps(value)}")]


def cli(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments)])
    assert done.exit_code == 0, done.output
    return done.stdout


def finished_sessions(run):
    summary = json.loads((run / "summary.json").read_text())
    assert {summary["status"], *(entry["status"] for entry in summary["sessions"])} == {"finished"}
    return summary["sessions"]


@pytest.mark.parametrize("case", SHIPPED)
def test_every_mode(case, workers, tmp_path, monkeypatch, no_report):
    file, name, blocks = SHIPPED[case]
    monkeypatch.chdir(ROOT)
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setattr("slm_lab.experiment.runs.dispatch.Processes", lambda *_: workers)
    monkeypatch.setattr("slm_lab.experiment.runs.footprint.usable_cores", lambda: 2)
    for name_of_count in ("_EPISODES", "_ROUND"):
        monkeypatch.setattr(baseline, name_of_count, 1)
    monkeypatch.setattr("slm_lab.experiment.session.drivers.world.VISIT_FRAMES", 2)
    monkeypatch.setattr("slm_lab.analysis.report._write_plot", lambda _, plot: str(plot.draw()))  # most of its time
    envs, agents, run = listed(blocks["env"]), listed(blocks["agent"]), tmp_path / "run"
    kind, algorithm = envs[0].get("kind", "gymnasium"), agents[0]["algorithm"]["name"]
    frames = ECOLOGY_FRAMES if kind == "ecology" else FRAMES
    variables, changes = needs(name, blocks, tmp_path)
    spec = [*variables, *sets(briefly(blocks, frames) | changes)]

    assert "is ready to train" in cli(file, name, "check", *spec)
    cli(file, name, "train", *spec, "--out", run)
    first = finished_sessions(run)
    assert len({entry["seed"] for entry in first}) == 2
    cli(f"train@{run}", *sets({f"env.{e}.max_frame": first[0]["frames"] + frames for e in range(len(envs))}))
    assert finished_sessions(run)[0]["frames"] > first[0]["frames"]
    assert cli(f"eval@{run}").count("Session") == 2
    assert "report.html" in cli(f"report@{run}")

    search = {"meta.max_session": 1, "meta.max_trial": 2, "meta.leaders": 0, "meta.objective.agent": 0}
    search |= {} if "search" in blocks else {"search": {"env.0.timeout__grid_search": [60, 61]}}
    cli(file, name, "search", *spec, *sets(search), "--out", tmp_path / "search")
    assert len(finished_sessions(tmp_path / "search")) == 2

    if not any(env["name"].startswith("HalfCheetah") for env in envs if kind == "gymnasium"):  # it needs OpenGL
        cli(file, name, "dev", *spec, "--out", tmp_path / "dev")
        if kind != "unity" or name == "ppo_gridworld":  # only a camera can be recorded
            cli(f"enjoy@{run}", "--video", tmp_path / "play.gif")
            assert (tmp_path / "play.gif").stat().st_size
    if algorithm != "Random" and agents[0].get("share_weights", True):
        cli(f"export@{run}")
        assert list((run / "export").glob("*.py" if algorithm == "TPG" else "*.onnx"))
    if kind != "ecology" and len(envs) == 1 and "body" not in blocks:
        assert ("1 episodes" if kind == "gymnasium" else "Dataset: ") in cli(
            f"extract@{run}", "--episodes", 1, "--set", "meta.workers=1", "--out", tmp_path / "data"
        )
