"""The settings of a world."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from slm_lab.spec.errors import SpecError
from slm_lab.spec.settings import Count, Fraction, NamedCall, NonNegative, Positive, Real, Settings, Whole

MOVES = ("stay", "left", "right", "up", "down")
ACTIONS = tuple(f"{move}{eat}{mate}" for move in MOVES for eat in ("_eat", "") for mate in ("_mate", ""))
LAYERS = CREATURES, FOOD = 0, 1
_MOST_GENES = 1_000_000

Side = Annotated[Count, Field(le=4096)]


class Rules(Settings):
    """With the defaults nobody is born, and nobody dies for a million steps: it is five 20-armed bandits."""

    width: Side = 10
    """Cells from left to right."""
    height: Side = 10
    """Cells from bottom to top."""
    num_agents: Count = 5
    """Founders."""
    sight_len: Annotated[Whole, Field(le=64)] = 0
    """How many cells a creature sees in each direction."""
    initial_food_density: Fraction = 1.0
    """The share of cells that start with food."""
    initial_food_regen_prob: Fraction = 1.0
    """The chance that a cell with no food grows some in a step."""
    food_decay_prob: Fraction = 0.0
    """The chance that a food spoils in a step. It keeps food scarce even where few creatures eat."""
    adaptive_food: bool = False
    """On each step, add a thousandth of the shortfall from `target_agent_density` to that chance."""
    target_agent_density: Fraction = 0.07
    """With `adaptive_food`, the creatures for each cell that it aims at."""
    food_size_mean: Real = 1.0
    """The mean health that a meal gives. Health is at most 1."""
    food_size_stddev: NonNegative = 0.0
    """The deviation of that. A meal never takes health away."""
    aging_rate: NonNegative = 1e-6
    """The health that a step costs."""
    aging_type: Literal["linear", "quadratic"] = "linear"
    """With `quadratic`, that cost is multiplied by the creature's age."""
    mating_cooldown_len: Whole | None = None
    """Steps from birth or mating until a creature can mate. With null it never can."""
    policy_score_mating_threshold: NonNegative = 0.2
    """A creature is mature, and can mate, while its policy score is below this."""
    policy_score_frequency: Count = 8
    """Steps between scorings."""
    ema_alpha: Annotated[Fraction, Field(lt=1)] = 0.9
    """How much of a creature's policy score each scoring keeps."""
    greedy_temperature: Annotated[Positive, Field(ge=1e-100)] = 1e-4
    """The temperature of the softmax over rewards that a policy is scored against."""
    reward_inputs: Annotated[list[Literal["obs", "actions", "health"]], Field(min_length=1)] = ["actions"]
    """What a reward network reads: the observation, the action, and health before and after eating."""
    n_layers: Annotated[Count, Field(le=100)] = 1
    """Affine layers in a reward network, with ReLU between them."""
    hidden_dim: Count = 1
    """The width of its hidden layers."""
    reward_weight_mean: Real = 0.0
    """The mean of a founder's weights. Biases start at 0."""
    reward_weight_stddev: NonNegative = 0.4
    """The deviation of a founder's weights."""
    mut_p: Fraction = 0.05
    """The chance that each of a child's genes mutates."""
    mut_sigma: NonNegative = 0.3
    """The deviation of what a mutation adds."""
    inherit: bool = True
    """With false, children get random genomes, as founders do. That is the control for selection."""
    rules: list[NamedCall] = []
    """Rules of your own, each a subclass of `slm_lab.WorldRule` as `module:Class`, or an object with arguments too."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.num_agents > self.cells:
            raise SpecError(
                f"{self.num_agents:,} creatures do not fit on {self.width}×{self.height} cells, one to a cell. "
                "Lower it, or raise width or height.",
                "num_agents",
            )
        if len(set(self.reward_inputs)) < len(self.reward_inputs):
            raise SpecError("names an input twice", "reward_inputs")
        if self.genes > _MOST_GENES:
            raise SpecError(f"gives {self.genes:,} genes, over the limit of {_MOST_GENES:,}", "hidden_dim")
        return self

    @property
    def cells(self) -> int:
        return self.width * self.height

    @property
    def window(self) -> tuple[int, int, int]:
        """The shape of an observation: [layer, x, y]."""
        return len(LAYERS), 2 * self.sight_len + 1, 2 * self.sight_len + 1

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """Of a reward network's observation, action and health inputs. One that it does not read has size 0."""
        layers, side, _ = self.window
        sizes = {"obs": layers * side * side, "actions": len(ACTIONS), "health": 2}
        return tuple(size * (name in self.reward_inputs) for name, size in sizes.items())

    @property
    def widths(self) -> list[int]:
        """Of a reward network's input, and of each layer's output."""
        return [sum(self.input_sizes), *[self.hidden_dim] * (self.n_layers - 1), 1]

    @property
    def genes(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in zip(self.widths, self.widths[1:], strict=False))
