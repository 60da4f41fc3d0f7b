"""The spec's `extract` block."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from slm_lab.spec.settings import Count, Positive, Settings, either


class ExtractSettings(Settings):
    """How episodes are played and recorded. In Python, these are the keyword arguments of an Extractor."""

    max_steps: Count | None = None
    """Steps after which an episode is truncated. By default the environment's own limit, or else 10,000."""
    actions: Annotated[list[int], Field(min_length=1)] | None = None
    """The actions that a random policy picks from. By default, all that are legal."""
    sample: bool = False
    """Draw each action from the policy's outputs, in place of taking the best."""
    outputs: Literal["logits", "probabilities", "q_values"] | None = None
    """What an ONNX or Keras model gives for discrete actions. Sampling needs to know. Q-values are used as logits."""
    scale: Positive = 1.0
    """Such a model gets observations times this."""
    channels_first: bool = False
    """Such a model gets images with their channels before their sides."""
    on_frame: Annotated[str | Callable[[Any], Any] | None, either("module:function")] = None
    """A function, or `module:function`, that changes every frame, those of resets too. Frames are pooled after it."""
    frame_skip: Count = 1
    """Steps of the environment that an action lasts, on top of its own. Their frames are max-pooled."""
    pad: Annotated[tuple[Count, Count] | None, either("[height, width]")] = None
    """Centre the recorded frames on black, in this height and width. The policy sees them without."""
