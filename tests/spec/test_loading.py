import json
import sys

import pytest

import slm_lab
from slm_lab.experiment.assembly.spec import load_run_spec
from slm_lab.spec.files import read_spec_file, shipped_folder
from slm_lab.spec.overrides import apply_overrides, parse_value
from slm_lab.storage.saved_run import SavedRun

MINIMAL = '{"mine": {"agent": {"algorithm": {"name": "PPO"}}, "env": {"name": "CartPole-v1", "max_frame": 100000}}}'


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, name="mine", **options):
        path = tmp_path / "my spéc.json"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return slm_lab.load_spec(path, name, **options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + MINIMAL,
        MINIMAL.replace(", ", ",\r\n"),
        ("// naïve\r\n" + MINIMAL).encode("utf-16"),
        MINIMAL.encode("utf-16-be"),
        MINIMAL.replace(', "max_frame"', ' // pasted\u2028, "max_frame"').replace("100000", "100000\n"),
        "// it's naïve, ${really}\n" + MINIMAL.replace("100000}", '1e5, /* "frames" */ },'),
        MINIMAL.replace('{"algorithm": {"name": "PPO"}}', '[{"algorithm": {"name": "PPO"}}]'),
        MINIMAL[:-1] + ', "broken": {"a": 1, "a": 2}}',
    ],
)
def test_a_file_as_people_save_it_gives_the_same_spec(load, text):
    assert load(text).to_json() == load().to_json()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (
            MINIMAL.replace('"PPO"', '"PPO", "lam": 1, "lam": 0'),
            "agent.algorithm.lam: this key is given more than once",
        ),
        (MINIMAL[:-1] + ', "mine": {}}', "more than one spec named"),
        (MINIMAL.replace("mine", "Mine"), 'Did you mean "Mine"'),
        (MINIMAL.replace(", ", "\n", 1), "not valid JSON: line 2"),
        (MINIMAL[9:-1], "maps names to specs"),
        (("// naïve\n" + MINIMAL).encode("cp1252"), "not UTF-8"),
        ("", "the file is empty"),
        (MINIMAL[:-1], "ends before a bracket"),
        ("\r\n# mine\r\n" + MINIMAL, "line 2, column 1: .*`# mine`. A comment starts with //"),
        (MINIMAL.replace('"PPO"', "“PPO”"), "straight quotes"),
        (MINIMAL.replace("100000", "None"), "true, false and null"),
        (MINIMAL.replace("100000", "100_000"), "no separators"),
        (MINIMAL.replace("100000", "100,000"), "no separators"),
        (MINIMAL.replace("100000", r'1, "map": "levels\one"'), r'line 1 has a lone \\ in "levels\\one"'),
        ("[" * 5000, "nested too deeply"),
        (MINIMAL.replace("100000", "[" * 500 + "]" * 500), "nested too deeply"),
        (" " * 1_000_001, "over the limit"),
        (MINIMAL.replace("100000", '"${frames}"'), "env.max_frame: .* --var frames=VALUE"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_the_cause(load, text, problem):
    with pytest.raises(slm_lab.SpecError, match=f"(?s)my spéc.json.*{problem}"):
        load(text)


@pytest.mark.parametrize(
    ("path", "value", "problem"),
    [
        ("agent.algorithm.gama", 0.9, 'agent.algorithm.gama: unknown key. Did you mean "gamma"?'),
        ("agent.algorithm.name", "ppo", 'agent.algorithm.name: unknown algorithm "ppo". Did you mean "PPO"?'),
        ("agent.algorithm.name", "nowhere:Mine", 'no module "nowhere"'),
        ("agent.algorithm.name", "mine.Mine", "For your own, write mine:Mine."),
        ("agent.algorithm.name", "mine.py:Mine", "with no path and no .py"),
        ("agent.algorithm.name", "__main__:Mine", "Define it in this script or notebook first"),
        ("agent.algorithm.name", "json:JSONDecoder", "not a subclass of slm_lab.Algorithm"),
        ("agent.algorithm.gamma", 1.5, "agent.algorithm.gamma: should be less than or equal to 1, got 1.5"),
        ("agent.algorithm.gamma", float("nan"), "agent.algorithm.gamma: should be"),
        ("agent.algorithm.clip_eps_spec", {"start_val": 1}, "clip_eps_spec.end_val: linear_decay needs this key"),
        ("agent.net.hid_layers", [64, 0], "agent.net.hid_layers.1: should be greater than or equal to 1, got 0"),
        ("agent.net.hid_layer", [8], 'Did you mean "hid_layers"?'),
        ("agent.net.optim_spec.lrr", 1, 'agent.net.optim_spec.lrr: Adam has no such argument. Did you mean "lr"?'),
        ("agent.nett", {}, 'agent.nett: unknown key. Did you mean "net"?'),
        ("env.name", "CartPol-v1", 'env.name: unknown environment "CartPol-v1". Did you mean "CartPole-v1"?'),
        ("env", "CartPole-v1", 'env: should be an object such as {"name": '),
        ("env.num_env", 4, 'env.num_env: unknown key. Did you mean "num_envs"?'),
        ("env.max_frame", 10.5, "env.max_frame: should be a valid integer"),
        ("env.max_frame", True, "env.max_frame: expected a number, got true"),
        ("env.gravity", 3, 'CartPole-v1 takes no argument "gravity"'),
        ("env.wrappers", ["NormalizeObservation"], "normalize_obs"),
        ("env.info_keys", ["=cmd()"], "cannot head a column"),
        ("env.1.name", "Acrobot-v1", "env is a list of 1"),
        ("meta.compile", "always", 'meta.compile: should be true, false or "auto", got "always"'),
        ("meta", {"stop_return": 1, "eval_frequency": None}, "meta.stop_return: needs evaluations"),
        ("metta.seed", 1, 'metta: unknown key. Did you mean "meta"?'),
    ],
)
def test_a_mistake_names_the_key_the_value_and_the_fix(load, path, value, problem):
    with pytest.raises(slm_lab.SpecError) as raised:
        slm_lab.Session(load(overrides={path: value}))
    assert problem in str(raised.value)
    assert "my spéc.json, spec mine" in str(raised.value)
    assert len(str(raised.value).splitlines()) == 2


@pytest.mark.parametrize("comment", ["", "// a\\b\n"])
def test_escapes_and_accents_are_read_alike_with_and_without_comments(load, comment):
    label = 'C:\\one\\\\two "é"\t/'
    text = MINIMAL.replace('{"algo', f'{{"name": {json.dumps(label)}, "algo').replace("mine", "cafe\u0301")
    assert load(comment + text, "caf\u00e9").agent[0].name == label


def test_nesting_is_allowed_up_to_its_limit_however_it_is_given(load):
    def nested(levels):  # the spec, its env and kwargs are three
        return "[" * (levels - 3) + "]" * (levels - 3)

    for give in (
        lambda levels: load("//\n" + MINIMAL.replace("100000", f'1, "kwargs": {{"a": {nested(levels)}}}')),
        lambda levels: load(overrides={"env.kwargs.a": json.loads(nested(levels))}),
    ):
        assert give(32).env[0].kwargs == {"a": json.loads(nested(32))}
        with pytest.raises(slm_lab.SpecError, match=r"env\.kwargs\.a.*the limit is 32 levels"):
            give(33)


def test_a_run_can_read_back_a_spec_over_the_limit_for_files(tmp_path):
    spec = slm_lab.make_spec(json.loads(MINIMAL)["mine"], overrides={"env.kwargs.map": "." * 1_000_001})
    (tmp_path / "spec.json").write_text(json.dumps({spec.name: spec.to_json()}))
    assert load_run_spec(SavedRun(tmp_path)).to_json() == spec.to_json()


def test_a_file_that_a_standard_module_hides_is_named(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "queue.py").write_text("class Shop: ...")
    with pytest.raises(slm_lab.SpecError, match=r"queue\.py has the name of a module that Python finds first"):
        load(overrides={"env.name": "queue:Shop"})


def test_variables_fill_whole_values_and_parts_of_text_and_stay_text(load):
    text = (
        MINIMAL.replace("100000", "${n}").replace("CartPole", "${env}").replace('{"algo', '{"name": "a ${who}", "algo')
    )
    spec = load(text, variables={"n": "2e3", "env": "Acrobot", "who": '", "x": "${n}'})
    assert (spec.env[0].max_frame, spec.env[0].name, spec.agent[0].name) == (2000, "Acrobot-v1", 'a ", "x": "${n}')


def test_overrides_pick_entries_and_never_change_their_input():
    spec = {"agent": [{"net": {"hid_layers": [1, 2]}}], "env": [{"name": "a"}, {"name": "b"}]}
    before = json.dumps(spec)
    changed = apply_overrides(spec, [("agent.net.hid_layers.1", 9), ("env.1.name", "c"), ("meta.seed", 3)])
    assert changed == {
        "agent": [{"net": {"hid_layers": [1, 9]}}],
        "env": [{"name": "a"}, {"name": "c"}],
        "meta": {"seed": 3},
    }
    assert json.dumps(spec) == before
    with pytest.raises(slm_lab.SpecError, match=r"Pick one, as in env\.0\.name"):
        apply_overrides(spec, [("env.name", "c")])
    assert [parse_value(text) for text in ("1e3", "null", "[1,]", "CartPole-v1", "")] == [
        1000,
        None,
        [1],
        "CartPole-v1",
        "",
    ]


def test_an_override_keeps_the_algorithms_other_defaults(load):
    optimizer = load(overrides={"agent.net.optim_spec.lr": 0.1}).agent[0].net.optim_spec
    assert (optimizer.name, optimizer.lr, optimizer.eps) == ("Adam", 0.1, 1e-5)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (path.name, name)
        for path in sorted(shipped_folder().glob("*.json"))
        for name in read_spec_file(path)
        # These need a player, a saved opponent or a dataset, which other tests give them.
        if path.name != "unity.json" and name not in ("ppo_against_frozen", "bc_cartpole", "iql_pendulum")
    ],
)
def test_every_shipped_spec_builds_and_its_resolved_form_is_a_fixed_point(file, name, caplog):
    def resolved(spec):
        session = slm_lab.Session(spec)
        session.close()
        return session.spec.to_json()

    first = resolved(slm_lab.load_spec(file, name))
    assert resolved(slm_lab.Spec.model_validate(json.loads(json.dumps(first)))) == first
    # A lone session searches nothing, and says so.
    assert set(caplog.messages) == ({"These keys have no effect here: search."} if first.get("search") else set())
