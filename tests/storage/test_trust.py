"""A run from elsewhere runs no code of its author's choosing, and a credential stays out of what is shared."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import slm_lab
from slm_lab.cli.main import app
from slm_lab.spec.credentials import find_credentials
from slm_lab.storage.archive import read_archive, write_archive
from tests.search.support import paying, quickly, without_report
from tests.support import blocks, session_of

SECRET = "sk-live-0123456789abcdef"


def cli(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = tmp_path_factory.mktemp("original")
    with without_report():
        session_of(blocks("PPO", "CartPole-v1", 32, meta={"eval_episodes": 1}), run).run()
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def with_env(run, env):
    [(name, spec)] = json.loads((run / "spec.json").read_text()).items()
    (run / "spec.json").write_text(json.dumps({name: spec | {"env": {"max_frame": 32} | env}}))


@pytest.mark.parametrize("mode", ["eval", "enjoy", "check", "train", "extract"])
def test_a_function_that_a_run_names_is_called_only_on_trust(mode, run, tmp_path):
    with_env(run, {"name": "os:mkdir", "kwargs": {"path": str(tmp_path / "ran")}, "isolation": "none"})
    refused = cli(f"{mode}@{run}")
    assert refused.exit_code == 2 and "os:mkdir" in refused.stderr and "--trust" in refused.stderr
    assert not (tmp_path / "ran").exists()
    cli(f"{mode}@{run}", "--trust")
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("env", "action"),
    [
        ({"name": "CartPole-v1", "wrappers": ["shutil.rmtree"]}, "call"),
        ({"name": "tests.envs:Counter", "length": {"$record": ["this:x", {}]}}, "call"),
        ({"name": "numpy:load"}, "import numpy"),
        ({"name": "tests.support:run_cli"}, None),
        ({"kind": "unity", "name": "player.x86_64"}, "start a Unity player"),
        ({"name": "tests.envs:Counter", "length": "${env:HOME}"}, "read one of your environment variables"),
        ({"name": "tests.envs:Counter"}, None),
        ({"name": "CartPole-v1", "wrappers": ["gymnasium.wrappers:TimeAwareObservation"]}, None),
    ],
)
def test_only_what_is_known_to_be_harmless_or_is_the_users_own_opens(env, action, run):
    from slm_lab.storage.saved_run import SavedRun

    with_env(run, env)
    if action is None:
        assert SavedRun(run).spec_blocks(run / "spec.json")[1]["env"]["name"] == env["name"]
    else:
        with pytest.raises(slm_lab.SpecError, match=f"would {action}"):
            SavedRun(run).spec_blocks(run / "spec.json")


def test_a_policy_imports_nothing_from_inside_its_run(run, monkeypatch):
    (run / "planted.py").write_text("open('ran', 'w').close()")
    for path in run.rglob("checkpoint/[bl]*st.safetensors"):
        policy = read_archive(path)
        policy["agents"][0]["settings"]["net"]["type"] = "planted:Net"
        write_archive(path, policy)
    monkeypatch.chdir(run)
    with pytest.raises(slm_lab.SpecError, match="from inside the run"):
        slm_lab.load_policy(".")
    assert not (run / "ran").exists()


def test_a_run_of_ones_own_needs_no_trust_until_it_is_someone_elses(tmp_path, monkeypatch, no_report):
    session_of(blocks(env="gymnasium:make", frames=9, id="CartPole-v1"), tmp_path / "run").run()
    assert cli(f"check@{tmp_path / 'run'}").exit_code == 0
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "another user"))
    monkeypatch.setenv("HOME", str(tmp_path / "another user"))
    assert "--trust" in cli(f"check@{tmp_path / 'run'}").stderr


def holding(run, text):
    return sorted(path.name for path in run.rglob("*") if path.is_file() and text.encode() in path.read_bytes())


def test_a_variable_reaches_the_environment_and_is_stored_nowhere(tmp_path, monkeypatch):
    spec = blocks(env="tests.search.envs:Keyed", frames=9, api_key="${env:SIMULATOR_KEY}")
    with pytest.raises(slm_lab.SpecError, match="needs the environment variable SIMULATOR_KEY"):
        session_of(spec)
    monkeypatch.setenv("SIMULATOR_KEY", SECRET)
    assert session_of(spec, tmp_path).run()["sessions"][0]["score"] == len(SECRET)
    assert holding(tmp_path, SECRET) == []
    assert "spec.json" in holding(tmp_path, "${env:SIMULATOR_KEY}")


def test_a_credential_that_is_written_out_is_masked_in_what_is_shared(tmp_path, caplog):
    spec = paying({"env.api_key__grid_search": [SECRET, SECRET + "0"]}, "Keyed", api_key=SECRET)
    with quickly():
        slm_lab.Experiment(slm_lab.Spec.parse(spec), tmp_path).run()
    slm_lab.write_report(tmp_path)
    assert not {"report.html", "trials.csv", "metrics.csv", "curves.csv"} & set(holding(tmp_path, SECRET))
    assert SECRET not in cli(f"check@{tmp_path}").output + caplog.text


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ({"apiKey": "hunter22"}, ["hunter22"]),
        ({"url": "postgres://me:hunter22@db/prices"}, ["hunter22"]),
        ({"url": "https://sim/run?token=abc123&x=1"}, ["abc123"]),
        ({"headers": ["Bearer abcd.1234.efgh"]}, ["abcd.1234.efgh"]),
        ({"args": ["--password", "hunter22"]}, ["hunter22"]),
        ({"key": "close", "tokenizer": "bytes", "sort_key": "timestamp"}, []),
    ],
)
def test_what_looks_like_a_credential(arguments, found):
    assert find_credentials(arguments) == found
