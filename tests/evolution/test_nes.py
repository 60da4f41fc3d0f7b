"""NES and its controllers, driven by hand as the population evaluator drives them."""

from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from slm_lab.agent.agent import build_algorithm
from slm_lab.agent.context import Context
from slm_lab.agent.settings import AgentSettings
from slm_lab.compute.compiler import Compiler
from slm_lab.space.actions import ActionCodec
from slm_lab.space.clock import Clock
from slm_lab.space.group import Group
from slm_lab.space.observations import StateCodec
from slm_lab.space.rows import Rows
from slm_lab.spec.errors import SpecError
from slm_lab.storage.archive import read_archive, write_archive
from slm_lab.storage.state import capture, restore
from tests.envs import OBSERVATIONS

VECTOR, SCREEN = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (6, 6, 3), np.uint8)
THREE, FREE = spaces.Discrete(3), spaces.Box(-np.inf, np.inf, (2,))
COMPRESSED = {"compressor": {"downsample": [1, 1], "max_centroids": 40, "novelty": 0.02}, "mu_init": 0.5}


def nes_of(observations=VECTOR, actions=THREE, others=(), frames=1, **keys):
    agent, groups = AgentSettings.parse({"algorithm": {"name": "NES", **keys}}), []
    for e, space in enumerate([observations, *others]):
        codecs = StateCodec(space), ActionCodec(actions)
        groups.append(Group(0, e, [0], Rows.allocate(1, *codecs), *codecs, f"Env{e}", Clock(1), frames=frames))
    envs = {group.e: SimpleNamespace(normalize_obs=False) for group in groups}
    nes = build_algorithm(Context(agent, agent, groups, envs, [Clock(1)], 0, Compiler(False)))
    nes.begin([np.full(group.rows.state.shape[1:], 20, group.states.dtype) for group in groups])
    return nes


def playing(nes, genomes, who, seed=0):
    controller = nes.Controller(nes.settings, nes.context.states, nes.context.actions, genomes, np.array(who))
    controller.begin(np.arange(len(who)), np.full(len(who), seed))
    return controller


def act(controller, states, rows=None, **extras):
    action = np.zeros((len(states), controller.actions.width), controller.actions.dtype)
    controller.act({"state": states, **extras}, np.arange(len(states)) if rows is None else np.array(rows), action)
    return action


def screens(seed, *shape):
    rng = np.random.default_rng(seed)
    return (20 + 200 * (rng.random((*shape, 6, 6, 1)) < 0.04)).repeat(3, -1).astype(np.uint8)


def generation(nes, fitness=None):
    """Each candidate sees two screens, and scores the sum of its actions."""
    count = nes.count_candidates()
    controller = playing(nes, nes.pack(0, count), range(count), nes.generation)
    scores = sum(act(controller, states).sum(1) for states in screens(nes.generation, 2, count))
    returns = np.array(scores if fitness is None else fitness(count), float)
    nes.tell(returns[:, None, None], {name: own[:, None, None] for name, own in controller.findings().items()})
    nes.generation += 1


@pytest.mark.parametrize("activation", ["tanh", "logistic"])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("hidden", [[], [5, 2]])
def test_the_net_is_its_formula(hidden, recurrent, activation):
    actions = spaces.Tuple([spaces.MultiDiscrete([3, 2]), spaces.Box(0, 4, (1,)), FREE])
    nes = nes_of(actions=actions, hid_layers=hidden, recurrent=recurrent, activation=activation)
    genomes = nes.pack(2, 4)
    controller = playing(nes, genomes, [1])
    for seed in range(2):  # the second episode starts from nothing again
        controller.begin(np.arange(1), np.zeros(1, int))
        memory = [np.zeros(width) for width in (*hidden, 8)]
        for state in np.random.default_rng(seed).normal(size=(4, 1, 3)).astype(np.float32):
            signal, rest = state[0], genomes["weights"][1]
            for own in memory:
                inputs = np.r_[signal, own if recurrent else [], 1]
                matrix, rest = np.split(rest, [len(inputs) * len(own)])
                sums = inputs @ matrix.reshape(len(inputs), -1)
                signal = own[:] = np.tanh(sums) if activation == "tanh" else 1 / (1 + np.exp(-sums))
            assert not len(rest)
            expected = [sums[:3].argmax(), sums[3:5].argmax(), np.tanh(sums[5]), *sums[6:]]
            assert act(controller, state)[0] == pytest.approx(expected, abs=1e-6)


def test_the_best_legal_choice_wins_even_among_saturated_neurons():
    nes = nes_of(actions=spaces.MultiDiscrete([3, 2]), activation="logistic")
    controller = playing(nes, {"weights": np.r_[np.zeros(15), 70, 90, 80, -1, -2][None]}, [0, 0, 0])
    mask = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 0, 1], [1, 0, 0, 1, 0]], bool)
    assert act(controller, np.zeros((3, 3), np.float32), mask=mask).tolist() == [[1, 0], [2, 1], [0, 0]]


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize("kind", ["box", "discrete", "tuple", "image", "vector_in_dict"])
def test_any_observation_is_read(kind, frames):
    space, show = OBSERVATIONS[kind]
    nes, features = nes_of(space, FREE, frames=frames, strategy="snes"), []
    codec = nes.context.states
    states = np.zeros((frames, *codec.shape), codec.dtype)
    for frame in range(frames):
        codec.write(states, frame, seen := show(frame))
        if kind == "vector_in_dict":
            features += [seen["speed"], seen["camera"].ravel() / 255]
        else:
            features += [spaces.flatten(space, seen) / (255 if kind == "image" else 1)]
    expected = np.r_[*features, 1] @ nes.pack(0, 1)["weights"].reshape(-1, 2)
    action = act(playing(nes, nes.pack(0, 1), [0]), states[None] if frames > 1 else states)
    assert action[0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("keys", [{"strategy": "snes"}, COMPRESSED])
def test_no_row_affects_another(keys):
    nes = nes_of(SCREEN, FREE, hid_layers=[9], recurrent=True, **keys)
    generation(nes)
    together, alone = playing(nes, nes.pack(0, 5), [0, 4, 3, 3, 1]), playing(nes, nes.pack(3, 4), [0])
    for step, states in enumerate(screens(7, 12, 5)):
        actions = act(together, states, [[0, 1, 2, 3, 4], [2, 4]][step % 2])
        assert np.array_equal(actions[2], act(alone, states[2:3])[0])
        assert actions[0].any() != step % 2
    assert np.array_equal(together.neurons[2], alone.neurons[0])
    assert all(np.array_equal(own[2], alone.findings()[name][0]) for name, own in together.findings().items())


def test_each_step_is_as_likely_to_be_sampled_though_seeds_are_shared():
    nes = nes_of(SCREEN, population=1000, **COMPRESSED)
    chosen = []
    for seed in (5, 5, 6):
        controller = playing(nes, nes.pack(0, 1000), range(1000), seed)
        for step in range(5):
            act(controller, np.full((1000, 6, 6, 3), step, np.uint8))
        chosen.append(controller.findings()["sample"][:, 0])
    assert np.bincount(chosen[0]) == pytest.approx([200] * 5, abs=45)
    assert np.array_equal(chosen[0], chosen[1])
    assert np.mean(chosen[0] == chosen[2]) == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize("strategy", ["xnes", "snes", "bdnes"])
def test_the_grown_net_acts_as_before_on_padded_codes(strategy):
    keys = {"actions": FREE, "hid_layers": [4], "recurrent": True}
    nes = nes_of(SCREEN, strategy=strategy, **keys, **COMPRESSED)
    generation(nes)
    generation(nes)
    old, new = len(nes.champion["dictionary"]), len(nes.coding["dictionary"])
    assert 1 < old < new
    assert (nes.report()["centroids"], nes.report()["parameters"]) == (old, (old + 5) * 4 + 14)
    before = playing(nes_of(spaces.MultiBinary(old), **keys), nes.champion, [0])
    after = playing(nes_of(spaces.MultiBinary(new), **keys), {"weights": nes.search.mean[None]}, [0])
    for code in np.random.default_rng(0).integers(2, size=(6, 1, old)).astype(np.float32):
        assert np.array_equal(act(before, code), act(after, np.pad(code, [(0, 0), (0, new - old)])))


def test_the_best_keeps_the_dictionary_that_it_was_scored_with():
    nes = nes_of(SCREEN, champion="best", **COMPRESSED)
    generation(nes, np.zeros)
    scored = nes.pack(1, 2)
    generation(nes, lambda count: np.r_[np.nan, 9, np.zeros(count - 2)])
    generation(nes, np.ones)
    assert len(scored["dictionary"]) < len(nes.coding["dictionary"])
    assert nes.report()["fitness_best"] == 9
    assert np.isfinite(nes.search.mean).all()
    fresh = nes_of(SCREEN, champion="best", **COMPRESSED)
    fresh.load_weights(nes.weights())
    np.testing.assert_equal(fresh.champion, scored)


def test_the_dictionary_starts_from_the_reset_screen():
    assert nes_of(SCREEN, compressor=True).champion["dictionary"].tolist() == [[[20] * 3] * 2]
    nes = nes_of(SCREEN, compressor={"subtract_background": True})
    assert (nes.champion["dictionary"].max(), nes.champion["backgrounds"].min()) == (0, 20)
    controller = playing(nes, nes.champion, [0])
    act(controller, np.full((1, 6, 6, 3), 50, np.uint8))
    assert controller.findings()["sample"].tolist() == [[30] * 6]


@pytest.mark.parametrize("variant", ["standard", "paper"])
@pytest.mark.parametrize("strategy", ["xnes", "snes", "bdnes"])
def test_a_restored_run_is_exact(strategy, variant, tmp_path):
    keys = {"strategy": strategy, "variant": variant, "hid_layers": [3], "champion": "best", **COMPRESSED}
    first, second = nes_of(SCREEN, **keys), nes_of(SCREEN, **keys)
    for _ in range(2):
        generation(first)
    write_archive(tmp_path / "state", capture(first))
    restore(second, read_archive(tmp_path / "state"))
    assert second.report() == first.report()
    for nes in (first, second) * 3:
        generation(nes)
    np.testing.assert_equal(capture(first), capture(second))


def test_fitness_is_the_mean_over_tasks_and_episodes():
    nes = nes_of(others=[spaces.Box(-5, 5, (3,))], champion="best", population=3)
    second = nes.pack(1, 2)
    nes.tell(np.array([[[9, 9], [0, 0]], [[4, 5], [5, 6]], [[0, 9], [0, 9]]], float), {})
    assert nes.report()["fitness_best"] == 5
    np.testing.assert_equal(nes.champion, second)


def test_what_cannot_work_is_refused():
    with pytest.raises(SpecError, match=r"one net, but Env0 has .* and Env1 has"):
        nes_of(others=[SCREEN])
    with pytest.raises(SpecError, match=r"algorithm\.compressor: it needs a uint8 image"):
        nes_of(compressor=True)
    with pytest.raises(SpecError, match=r'algorithm\.strategy: .* Use "snes"'):
        nes_of(hid_layers=[1000, 1000])
    for other in (nes_of(recurrent=True), nes_of(SCREEN, compressor=True)):
        with pytest.raises(SpecError, match="do not fit"):
            nes_of().load_weights(other.weights())
