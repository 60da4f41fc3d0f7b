"""What qualifies a session's results. The summary and the report keep it, where a notice alone would be lost."""

import logging
from typing import Any, Literal

from slm_lab.env.base import Env, Resumption
from slm_lab.env.findings import unrepeatable_text
from slm_lab.env.levels import differing_level
from slm_lab.env.settings import SteppedSettings
from slm_lab.rollout.evaluation import Evaluator
from slm_lab.space.seeds import seeded_globals
from slm_lab.storage.attributes.snapshots import Snapshot

log = logging.getLogger(__name__)

Kind = Literal["inexact_resume", "unrepeatable", "evaluation_cut_short", "levels_differ", "one_game"]
_DIFFERS = "From there on, this run differs from one that was never stopped."


class Caveats:
    """The first sentence of each kind."""

    saved = ("texts", "device")

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.device = ""  # that the session has trained on, where that is known

    def add(self, kind: Kind, text: str) -> None:
        if kind not in self.texts or kind == "inexact_resume":
            log.warning("%s", text)
        self.texts.setdefault(kind, text)

    def note_resumption(self, env: Env, outcome: Resumption) -> None:
        place = f"At frame {env.clock.frame:,}, {env.settings.name}"
        if not outcome.episodes_go_on:
            lost = f"cannot be brought back to where it was ({outcome.cause}), so its open episodes end as truncated"
            self.add("inexact_resume", f"{place} {lost}. The resume is not exact. {_DIFFERS}")
        elif outcome.cause:
            advice = "If they affect play, the resume is not exact. To save them, write get_state and set_state."
            self.add("inexact_resume", f"{place} is back where it was, but {outcome.cause}. {advice}")

    def note_device(self, device: str) -> None:
        if self.device not in ("", device):
            moved = (
                f"The run has trained on the {self.device}, and goes on with the {device}, so the resume is not exact"
            )
            self.add("inexact_resume", f"{moved}. {_DIFFERS}")
        self.device = device

    def note_unsaved(self, name: str, state: Any) -> None:
        """`state` is what a checkpoint holds of the agent of this name."""
        if unsaved := sorted(_unsaved(state)):
            changed = f"{name} had changed {', '.join(unsaved)}, which the checkpoint does not hold"
            self.add("inexact_resume", f"{changed}. They start afresh, so the resume is not exact. {_DIFFERS}")

    def note_unrepeatable(self, env: Env) -> None:
        if isinstance(env.settings, SteppedSettings) and not env.settings.findings.repeatable:
            self.texts.setdefault("unrepeatable", unrepeatable_text(env.settings.name))

    def note_evaluation(self, evaluator: Evaluator) -> None:
        if evaluator.shortfall:
            self.add("evaluation_cut_short", evaluator.shortfall)
        if evaluator.has_repeated:
            text = (
                f"Nothing in {evaluator.settings.name} or its players is random, so all games of an evaluation are the"
            )
            self.add("one_game", f'{text} same, and count as one. For a sample, set meta.eval_against to "Random".')

    def note_levels(self, env: Env, evaluator: Evaluator) -> None:
        """Call it once the evaluator has played for the last time, and has been closed."""
        training, evaluation = (next(iter(carried), None) for carried in (env.carried(), evaluator.carried))
        if not (training and evaluation) or env.settings.is_stock or env.settings.eval:
            return
        try:
            with seeded_globals(0):
                names = differing_level(env.settings, training, evaluation, min(max(env.clock.frame // 20, 50), 1000))
        except Exception:  # the run itself is done, and sound
            log.debug("Comparing the levels failed", exc_info=True)
            return
        if names:
            self.add(
                "levels_differ",
                f"Training's copies of {env.settings.name} have moved to a level that evaluation's have not: they "
                f"differ in {names}. The scores are those of evaluation's level.",
            )


def _unsaved(state: Any) -> set[str]:
    if isinstance(state, dict) and "tensors" in state:  # an algorithm's. Format 1 has no attributes.
        return set(Snapshot.of(state["attributes"]).lost if state.get("attributes") else state.get("unsaved", ()))
    parts = state.values() if isinstance(state, dict) else state if isinstance(state, list) else ()
    return set().union(*map(_unsaved, parts))
