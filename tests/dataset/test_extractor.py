import gc
import os
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
import torch

import slm_lab
from slm_lab.dataset.episode import Padding
from slm_lab.rollout.export import to_onnx
from slm_lab.workers.process import WorkerError
from tests.support import blocks, session_of

INVADERS = {"name": "ALE/SpaceInvaders-v5", "preprocess": "none"}


def toy(name, **keys):
    return {"name": f"tests.envs:{name}", **keys}


@pytest.mark.parametrize("env", [INVADERS, {"name": "LunarLander-v3"}, {"name": "Blackjack-v1"}], ids=str)
def test_an_episode_replays_in_plain_gymnasium_bit_for_bit(env):
    with slm_lab.Extractor(env, seed=1, max_steps=150) as extractor:
        extractor.episode(0)
        episode = extractor.episode(3)
    plain = gymnasium.make(env["name"])
    steps = [(plain.reset(seed=episode.seed)[0],), *map(plain.step, episode.actions)]
    recorded = np.transpose(episode.observations) if env["name"] == "Blackjack-v1" else episode.observations
    np.testing.assert_array_equal(recorded, [step[0] for step in steps])
    assert episode.rewards.tolist() == [step[1] for step in steps[1:]]
    assert episode.terminations.tolist() == [step[2] for step in steps[1:]]
    assert (episode.terminations | episode.truncations).tolist() == [False] * (len(episode) - 1) + [True]
    assert len(episode.infos) == len(episode) + 1


def test_the_action_that_is_stored_is_the_one_that_was_played():
    episode = slm_lab.Extractor("HalfCheetah-v5", lambda _, rng: rng.uniform(-1, 1, 6), max_steps=30).episode()
    plain = gymnasium.make("HalfCheetah-v5")
    plain.reset(seed=episode.seed)
    np.testing.assert_array_equal(episode.observations[1:], [plain.step(action)[0] for action in episode.actions])
    with pytest.raises(slm_lab.RunError, match="no action of Box"):
        slm_lab.Extractor("Pendulum-v1", lambda _: [0, 0]).episode()


def test_episode_k_depends_only_on_the_seed_and_k():
    def policy(observation):
        return int(np.random.random() < 0.5)

    alone, together = (slm_lab.Extractor("CartPole-v1", policy, seed=4, workers=n).statistics(7, True) for n in (1, 3))
    assert alone[["seed", "length", "total_reward"]].equals(together[["seed", "length", "total_reward"]])
    assert alone.seed.nunique() == 7 and (alone.length == alone.total_reward).all()
    np.testing.assert_array_equal(
        together.observations[5], slm_lab.Extractor("CartPole-v1", policy, seed=4).episode(5).observations
    )
    assert not set(alone.seed) & set(slm_lab.Extractor("CartPole-v1", seed=5).statistics(7).seed)


@pytest.mark.parametrize("n", [0, 1, 4, 9])
def test_exactly_n_observations_with_their_boundaries(n):
    frames = slm_lab.Extractor(toy("ReusedBuffer")).observations(n)
    assert frames.observations.tolist() == [[t % 4] for t in range(n)]
    assert frames.first.tolist() == [t % 4 == 0 for t in range(n)]


def test_a_count_of_steps_cuts_the_last_episode_short():
    episodes = list(slm_lab.Extractor(toy("Counter")).episodes(steps=7))
    assert [(len(own), own.terminations[-1], own.truncations[-1]) for own in episodes] == [
        (3, 1, 0),
        (3, 1, 0),
        (1, 0, 1),
    ]
    assert episodes[-1].observations.tolist() == [[0], [1]]


def test_frames_are_changed_then_pooled_then_padded():
    def draw(observation):
        return np.array([[observation[0], 9 - observation[0]]], np.uint8)

    seen = []
    options = {"on_frame": draw, "frame_skip": 3, "pad": (3, 5)}
    extractor = slm_lab.Extractor(
        toy("Counter", length=5), lambda frame, reward: seen.append((frame.shape, reward)) or 0, **options
    )
    episode = extractor.episode()
    assert episode.observations[:, 1, 1:3].tolist() == [[0, 9], [3, 8], [5, 5]]
    assert episode.observations.sum() == 30 and episode.observations.dtype == np.uint8
    assert (episode.rewards.tolist(), episode.infos[-1], seen) == ([3, 2], {"t": 5}, [((1, 2), 0), ((1, 2), 3)])
    assert extractor.observation_space.contains(episode.observations[0])


@pytest.mark.parametrize(
    ("frame", "padded"), [((4, 6), (8, 9)), ((4, 6, 3), (8, 9, 3)), ((1, 4, 6), (1, 8, 9)), ((4, 6, 1), (8, 9, 1))]
)
def test_padding_finds_the_sides(frame, padded):
    frames = Padding(frame, (8, 9))(np.ones((2, *frame)))
    assert frames.shape == (2, *padded)
    assert frames[0].squeeze()[2:6, 1:7].sum() == frames[0].sum() == np.prod(frame)


def test_random_play_keeps_to_its_subset_and_to_masks():
    assert set(slm_lab.Extractor(INVADERS, seed=0, actions=[1, 4], max_steps=40).episode().actions) == {1, 4}
    assert {own.actions[0] for own in slm_lab.Extractor(toy("MaskedBandit"), seed=0).episodes(20)} == {0, 1}
    assert len(slm_lab.Extractor(toy("DictMask")).episode()) == 3  # the environment asserts


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each gives the scores [1, 3] for a side of 0 and [3, 1] for a side of 1, from a 16×16 image scaled to 1."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    folder, weights = tmp_path_factory.mktemp("models"), np.zeros((16, 16, 2), np.float32)
    weights[2, 2], weights[2, 13] = [1, 3], [3, 1]  # the corners of a 12×12 image at the centre
    model = keras.Sequential([keras.Input((16, 16, 1)), keras.layers.Flatten(), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([weights.reshape(-1, 2)])
    model.save(folder / "model.keras")
    nodes = [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["y"])]
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in [("x", ["n", 1, 16, 16]), ("y", ["n", 2])]
    ]
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(weights.reshape(-1, 2), "w")])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), folder / "model.onnx"
    )
    return folder


@pytest.mark.parametrize("file", ["model.keras", "model.onnx"])
def test_a_model_plays_greedily_or_by_its_outputs(models, file):
    options = {"scale": 1 / 255, "channels_first": file.endswith("onnx"), "seed": 0, "workers": 1}

    def wins(**more):
        return (
            slm_lab.Extractor(toy("NameTheSide", observations="image"), models / file, **options, **more)
            .statistics(400)
            .total_reward.mean()
        )

    assert wins() == 0
    assert wins(sample=True, outputs="probabilities") == pytest.approx(1 / 4, abs=0.06)
    assert wins(sample=True, outputs="logits") == pytest.approx(1 / (1 + np.e**2), abs=0.05)
    with pytest.raises(slm_lab.SpecError, match="sampling needs to know"):
        wins(sample=True)
    with pytest.raises(
        slm_lab.SpecError, match=r"the model takes shape \(.*16, 16.*\), but the observations have shape \(4,\)"
    ):
        slm_lab.Extractor("CartPole-v1", models / file)


def test_a_run_plays_as_itself_as_its_export_and_by_sampling(tmp_path, no_report):
    net = {"type": "RecurrentNet", "fc_hid_layers": [], "rnn_hidden_size": 8, "seq_len": 3}
    session_of(blocks("PPO", "Recall", 64, hybrid=True, agent={"net": net}), tmp_path).run()
    policy = slm_lab.load_policy(tmp_path)
    (tmp_path / "policy.onnx").write_bytes(to_onnx(policy))

    def actions(source, **options):
        episodes = slm_lab.Extractor(toy("Recall", hybrid=True), source, seed=0, **options).episodes(6)
        return np.array([np.column_stack(own.actions) for own in episodes])

    greedy, sampled = actions(tmp_path), actions(policy, sample=True)
    np.testing.assert_allclose(actions(tmp_path / "policy.onnx"), greedy, atol=1e-5)
    np.testing.assert_array_equal(actions(policy, sample=True, workers=2), sampled)
    np.testing.assert_array_equal(actions(policy), greedy)
    with pytest.raises(
        slm_lab.SpecError, match=r"the model is for .*Discrete\(3\).*, but the spaces are .*Discrete\(2\)"
    ):
        slm_lab.Extractor(toy("Recall"), tmp_path / "policy.onnx")
    assert sampled[..., 1].std() > 0.3 > greedy[..., 1].std()
    with pytest.raises(
        slm_lab.SpecError, match=r"the policy's observations are .*\(2,\).*, but the environment's .*\(4,\)"
    ):
        slm_lab.Extractor("CartPole-v1", tmp_path)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (
            {"pad": (200, 256)},
            r"extract.pad: a frame of shape \(210, 160, 3\) does not fit into its padding, \(200, 256\)",
        ),
        ({"actions": [0, 6]}, r"not all actions of Discrete\(6\)"),
        ({"scale": 2}, "extract.scale: has no effect"),
        ({"max_steps": 0}, "extract.max_steps"),
        ({"frameskip": 2}, 'Did you mean "frame_skip"'),
    ],
)
def test_refusals(options, problem):
    with pytest.raises(slm_lab.SpecError, match=problem):
        slm_lab.Extractor(INVADERS, **options)


def leftovers():
    gc.collect()
    maps = Path("/proc/self/maps")
    return set(psutil.Process().children()), maps.exists() and "memfd:batches" in maps.read_text()


def test_the_provider_gives_distinct_batches_that_stay_whole_and_leaves_nothing():
    before = leftovers()
    options = {"seed": 0, "on_frame": lambda observation: observation.reshape(2, 2), "pad": (4, 4)}
    with slm_lab.Extractor("CartPole-v1", workers=2, **options).provider(50, batches=12, queued=2) as provider:
        kept = list(provider)
    assert len({frame.tobytes() for batch in kept for frame in batch.observations}) == 600
    assert all(batch.first[0] for batch in kept)
    starts = np.concatenate([batch.observations[batch.first] for batch in kept])
    assert len(starts) > 24 and np.abs(starts).max() <= 0.05  # where CartPole starts

    with slm_lab.Extractor("CartPole-v1", workers=1, **options).provider(50, queued=2) as provider:
        for expected, batch in zip(kept, provider, strict=False):
            np.testing.assert_array_equal(batch.observations, expected.observations)
            batch.observations[...] = 7
        assert len(provider._queue._buffers) <= 4
    assert list(provider) == []
    del kept, batch, expected, provider
    assert leftovers() == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("loaders", [0, 2])
def test_the_provider_is_a_torch_dataset(loaders):
    provider = slm_lab.Extractor("CartPole-v1", seed=0, workers=1).provider(10, batches=5)
    loader = torch.utils.data.DataLoader(provider, batch_size=None, num_workers=loaders)
    batches = [*loader, *loader]  # a second epoch repeats nothing
    assert len(batches) == 5
    assert len(torch.cat([batch.observations for batch in batches]).unique(dim=0)) == 50


def test_the_provider_passes_on_a_workers_exception():
    before = leftovers()
    with pytest.raises(WorkerError, match="the physics broke"):
        next(slm_lab.Extractor(toy("Faulty", fault="raise"), workers=2).provider(20))
    assert leftovers()[0] == before[0]
