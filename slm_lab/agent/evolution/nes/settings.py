"""The spec keys of NES."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from slm_lab.agent.evolution.base import EvolutionSettings
from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Fraction, NonNegative, Positive, Settings, either


class CompressorSettings(Settings):
    """Turns a screen into a bit for each centroid of a growing dictionary. `true` takes the defaults."""

    downsample: Annotated[tuple[Count, Count], either("[rows, columns]")] = (3, 2)
    """Keep every so many rows and columns of the screen."""
    subtract_background: bool = False
    """Take the reset screen away from every screen, down to black."""
    seed_proportion: Fraction = 1.0
    """The first centroid is this much of the reset screen, and the rest uniform noise."""
    tolerance: Fraction = 0.005
    """Coding stops once what is left of a screen has no more than this mean, where white is 1."""
    coding: Literal["distinct", "paper"] = "distinct"
    """Whether each pick of a code is another centroid, or as in the paper's own code may be the same one again."""
    max_active: Count | None = None
    """The most picks in a code. By default a third of the dictionary, but at least 2, or with `paper` coding 1."""
    novelty: Annotated[Fraction, Field(gt=0)] = 0.005
    """What a code leaves of a sampled screen becomes a centroid if its mean is at least this."""
    max_centroids: Count = 150
    """The dictionary stops growing at this size."""

    @classmethod
    def shorthand(cls, value: Any) -> Any:
        return {} if value is True else value


class NESSettings(EvolutionSettings):
    strategy: Literal["xnes", "snes", "bdnes"] = "xnes"
    """The search distribution's covariance: full, diagonal, or a full block for each layer."""
    variant: Literal["standard", "paper"] = "standard"
    """The standard rates and update, or those of Playing Atari with Six Neurons."""
    population: Annotated[Count, Field(ge=2)] | None = None
    """Candidates in a generation. By default it follows from the number of parameters, and grows with it."""
    rescale_popsize: Positive = 1.0
    """For the `paper` variant: a factor on the default population."""
    rescale_lrate: Positive = 1.0
    """For the `paper` variant: a factor on the learning rate."""
    mu_init: NonNegative = 0.0
    """Each entry of the first mean is uniform between minus this and this."""
    sigma_init: Positive = 1.0
    """The first standard deviation of every parameter."""
    sigma_new: Positive = 1.0
    """The first standard deviation of the weights that a new centroid brings. The paper has 0.01."""
    hid_layers: list[Count] = []
    """The width of each hidden layer."""
    recurrent: bool = False
    """Each layer, the last too, also reads its own outputs of the step before."""
    activation: Literal["tanh", "logistic"] = "tanh"
    """Of every neuron."""
    champion: Literal["mean", "best"] = "mean"
    """The distribution's mean, or the candidate with the best fitness so far, which may have been lucky."""
    compressor: CompressorSettings | None = None
    """Without one, the net reads the observation itself."""

    @classmethod
    def rewrite(cls, block: dict[str, Any]) -> dict[str, Any]:
        return block | {"compressor": None} if block.get("compressor") is False else block

    @model_validator(mode="after")
    def _factors_apply(self) -> Self:
        for key in ("rescale_popsize", "rescale_lrate"):
            if self.variant != "paper" and getattr(self, key) != 1:
                raise SpecError('this factor belongs to the paper\'s rates. Remove it, or set "variant": "paper".', key)
        if self.population and self.rescale_popsize != 1:
            raise SpecError("it scales the default population, but population is set. Remove one.", "rescale_popsize")
        return self

    def idle_keys(self) -> Iterator[str]:
        if not self.compressor:
            yield from self.changed("sigma_new")
