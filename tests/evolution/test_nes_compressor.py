import numpy as np
import pytest
from gymnasium import spaces

from slm_lab.agent.evolution.nes.compressor import Compressor
from slm_lab.agent.evolution.nes.settings import CompressorSettings
from slm_lab.space.observations import StateCodec
from slm_lab.spec.errors import SpecError

NONE = np.zeros((0, 1, 1), np.uint8)


def compressor_of(shape, frames=1, white=255, **keys):
    states = StateCodec(spaces.Box(0, white, shape, np.uint8)).widened(frames)
    return Compressor(CompressorSettings.parse({"downsample": [1, 1], **keys}), states)


def as_bytes(values):
    return np.array(values, np.uint8)


@pytest.mark.parametrize(
    ("shape", "frames", "grey"),
    [
        ((210, 160, 3), 1, lambda state: state.sum(2) // 3),
        ((10, 7, 3), 1, lambda state: state.sum(2) // 3),  # sides that do not divide
        ((3, 9, 7), 1, lambda state: state.sum(0) // 3),
        ((9, 7), 1, lambda state: state),
        ((1, 9, 7), 2, lambda state: state.reshape(18, 7)),
    ],
)
def test_downsampling(shape, frames, grey):
    states = np.random.default_rng(0).integers(256, size=(3, *[frames] * (frames > 1), *shape), dtype=np.uint8)
    compressor = compressor_of(shape, frames, downsample=[3, 2])
    images = compressor.images(states, np.array([2, 0]), NONE).reshape(2, *compressor.shape)
    assert np.array_equal(images, [grey(states[row])[::3, ::2] for row in (2, 0)])


@pytest.mark.parametrize("white", [1, 15, 255])
def test_white_is_the_upper_bound_of_the_space(white):
    images, black = white * as_bytes([[1, 0, 0, 0], [1, 1, 0, 0]]), np.zeros((1, 2, 2), np.uint8)
    dictionary = compressor_of((2, 2), white=white, novelty=0.3).train(images, black)
    assert dictionary[1:].tolist() == [[[white, white], [0, 0]]]


def test_the_nearest_background_is_subtracted_without_wrapping():
    states, backgrounds = as_bytes([[[10, 90, 0]], [[200, 255, 190]]]), as_bytes([[[20, 20, 20]], [[200, 200, 200]]])
    assert compressor_of((1, 3)).images(states, np.arange(2), backgrounds).tolist() == [[0, 70, 0], [0, 55, 0]]


@pytest.mark.parametrize("size", [1, 2, 5, 12, 40])
def test_codes_are_those_of_the_plain_greedy_method(size):
    rng = np.random.default_rng(size)
    dictionary, images = (rng.integers(4, size=(n, 70)) * 85 * (rng.random((n, 70)) < 0.2) for n in (size, 60))
    dictionary[-1] = dictionary[0]  # a tie
    residuals = as_bytes(images)
    codes = compressor_of((7, 10), tolerance=0.03).encode(residuals, as_bytes(dictionary))
    for image, code, residual in zip(images, codes, residuals, strict=True):
        left, taken = image, np.zeros(size, bool)
        for _ in range(min(size, max(2, size // 3))):
            nearest = np.where(taken, np.inf, abs(left - dictionary).sum(1)).argmin()
            left, taken[nearest] = np.maximum(0, left - dictionary[nearest]), True
            if left.mean() / 255 <= 0.03:
                break
        assert np.array_equal(code, taken)
        assert np.array_equal(residual, np.maximum(0, image - dictionary[taken].sum(0)))


def test_the_papers_coding_may_pick_a_centroid_again_and_counts_it_once_in_what_is_new():
    far = [[0, 0, 250, 250]] * 5
    dictionary, image = as_bytes([[40, 40, 0, 0], *far]).reshape(6, 2, 2), as_bytes([[80, 80, 0, 0]])
    paper, distinct = (compressor_of((2, 2), coding=coding, novelty=0.01) for coding in ("paper", "distinct"))
    assert paper.encode(image.copy(), dictionary).tolist() == [[1, 0, 0, 0, 0, 0]]
    assert distinct.encode(image.copy(), dictionary).tolist() == [[1, 1, 0, 0, 0, 0]]
    assert paper.train(image, dictionary)[6:].tolist() == [[[40, 40], [0, 0]]]
    assert [paper.limits(size)[0] for size in (1, 5, 6, 9)] == [1, 1, 2, 3]


def test_a_background_and_a_detail_combine_and_no_centroid_is_taken_twice():
    dictionary = as_bytes([[90, 90, 0, 0], [0, 0, 50, 0], [0, 0, 0, 200]])
    images = as_bytes([[90, 90, 50, 0], [90, 90, 0, 0], [0, 0, 0, 0], [0, 0, 100, 0]])
    assert compressor_of((1, 4)).encode(images, dictionary).tolist() == [[1, 1, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]]
    assert images[3].tolist() == [0, 0, 50, 0]
    assert compressor_of((1, 4), max_active=1).encode(as_bytes([[90, 90, 50, 0]]), dictionary).tolist() == [[1, 0, 0]]


def test_training_appends_what_is_new_up_to_the_cap():
    first = as_bytes([[[90, 90, 0, 0]]])
    images = as_bytes([[90, 80, 60, 0], [90, 90, 60, 0], [90, 90, 0, 9], [90, 90, 0, 70]])
    grown = compressor_of((1, 4), novelty=0.01).train(images, first)
    assert grown[:, 0].tolist() == [[90, 90, 0, 0], [0, 0, 60, 0], [0, 0, 0, 70]]
    assert np.array_equal(compressor_of((1, 4), novelty=0.01, max_centroids=2).train(images, first), grown[:2])
    assert images[0].tolist() == [90, 80, 60, 0]


def test_the_first_centroid_mixes_the_screen_with_noise():
    image, rng = np.full(900, 200, np.uint8), np.random.default_rng(0)
    assert (compressor_of((30, 30)).first_dictionary(image, rng) == 200).all()
    mixed = compressor_of((30, 30), seed_proportion=0.8).first_dictionary(image, rng)
    assert (mixed.min(), mixed.max()) == (160, 211)


@pytest.mark.parametrize("space", [spaces.Box(0, 1, (8, 8)), spaces.Box(0, 255, (128,), np.uint8)])
def test_it_needs_an_image(space):
    with pytest.raises(SpecError, match="needs a uint8 image"):
        Compressor(CompressorSettings(), StateCodec(space))
