"""The `search` block, and what is refused before a search starts."""

import pytest

import slm_lab
from slm_lab.experiment.runs.search.plan import Plan
from slm_lab.experiment.runs.search.space import read_parameters
from slm_lab.spec.files import read_spec_file
from tests.experiment.test_real_specs import SAMPLES
from tests.search.support import paying
from tests.support import blocks

PAY = {"env.pay__choice": [1, 2]}


def test_nested_dotted_and_listed_forms_name_the_same_key():
    forms = [
        {"agent.net.optim_spec.lr__uniform": [0, 1]},
        {"agent": {"net": {"optim_spec.lr__uniform": [0, 1]}}},
        {"agent": [{"net": {"optim_spec": {"lr__uniform": [0, 1]}}}]},
    ]
    assert {read_parameters({"search": form})[0].name for form in forms} == {"agent.net.optim_spec.lr"}
    several = {"env": [{}, {}], "search": {"env": [{"x__choice": [1]}, {"x__choice": [1]}]}}
    assert [own.name for own in read_parameters(several)] == ["env.0.x", "env.1.x"]


@pytest.mark.parametrize(
    ("search", "meta", "message"),
    [
        (None, {}, "nothing to search"),
        ({"env.pay__unifrom": [0, 1]}, {}, 'Did you mean "uniform"'),
        ({"env.pay": [0, 1]}, {}, "names no sampler"),
        ({"env.pay__uniform": [1, 0]}, {}, "should be [low, high]"),
        ({"env.pay__uniform": ["a", 1]}, {}, "should be [low, high]"),
        ({"env.pay__loguniform": [0, 1]}, {}, "both above 0"),
        ({"env.pay__randint": [1, 1]}, {}, "high is left out"),
        ({"env.pay__qrandint": [1, 3, 4]}, {}, "a multiple of step"),
        ({"env.pay__normal": [0, 0]}, {}, "deviation above 0"),
        ({"env.pay__choice": []}, {}, "a list of values"),
        (PAY | {"env": {"pay__uniform": [0, 1]}}, {}, "searched twice"),
        ({"meta.seed__choice": [1, 2]}, {}, "use max_session"),
        ({"agent.algorithm.gama__uniform": [0, 1]}, {}, "agent.algorithm.gama"),
        ({"env.num_envs__choice": [0, -1]}, {}, "env.num_envs"),
        ({f"env.x{n}__grid_search": list(range(10)) for n in range(6)}, {}, "1,000,000 trials"),
        (PAY, {"objective": "total_rewrd"}, 'Did you mean "total_reward"'),
        (PAY, {"objective": {"agent": 1}}, "no agent 1"),
        (PAY, {"pruner": "median"}, "needs evaluations along the way"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(search, meta, message, tmp_path):
    with pytest.raises(slm_lab.SpecError) as refusal:
        slm_lab.Experiment(slm_lab.Spec.parse(paying(search, meta=meta)), tmp_path / "run")
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_a_repeated_value_counts_once():
    assert read_parameters({"search": {"env.pay__grid_search": [1, 2, 1]}})[0].arguments == [1, 2]


def test_a_grid_with_sampled_keys_repeats_each_cell():
    spec = paying({"env.pay__grid_search": [1, 2, 3], "env.noise__uniform": [0, 1]}, meta={"max_trial": 4})
    assert Plan(slm_lab.Spec.parse(spec)).trials == 12


def test_trials_that_share_their_code_compile_it_where_one_session_would_not(monkeypatch):
    monkeypatch.setattr("slm_lab.experiment.runs.search.plan.has_cpp_compiler", lambda: True)
    spec = blocks("PPO", "CartPole-v1", 30_000, meta={"compile": "auto"})
    shared, apart = {"agent.algorithm.gamma__uniform": [0.9, 1]}, {"agent.net.hid_layers.0__randint": [8, 99]}
    chosen = [Plan(slm_lab.Spec.parse(spec | {"search": own})).blocks["meta"]["compile"] for own in (shared, apart)]
    assert chosen == [True, "auto"]


def test_the_shipped_search_is_ready():
    assert Plan(slm_lab.load_spec("search.json", "ppo_cartpole_search")).trials == 20


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="set SLM_LAB_SAMPLES to a folder of SLM Lab 4 and 5 specs")
def test_real_search_blocks_parse():
    planned = 0
    for file in sorted(SAMPLES.glob("**/*.json")):
        for name, spec in read_spec_file(file).items():
            try:
                assert not spec.get("search") or read_parameters(spec)
            except slm_lab.SpecError as error:  # two vary their number of Hogwild workers, and one is misspelt
                assert "meta.max_session" in str(error) or "max_size_choice" in str(error), f"{file}, {name}"
            if spec.get("search") and planned < 5 and "CartPole-v1" in str(spec["env"]):
                try:
                    loaded = slm_lab.load_spec(file, name)
                except slm_lab.SpecError:  # test_real_specs checks why
                    continue
                planned += Plan(loaded).trials > 0
    assert planned == 5
