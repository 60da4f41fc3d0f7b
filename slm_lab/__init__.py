"""SLM Lab. Names load on first use, so that `slm-lab --help` does not wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slm_lab.agent.algorithm.base import Algorithm, AlgorithmSettings
    from slm_lab.agent.algorithm.learner import Learner
    from slm_lab.agent.memory.base import Memory, MemorySettings
    from slm_lab.agent.net.base import Net, NetSettings
    from slm_lab.agent.training.pace import OffPolicySettings
    from slm_lab.analysis.report import write_report
    from slm_lab.api.run import TrainedRun, open_run
    from slm_lab.api.training import train
    from slm_lab.cli.progress import Display
    from slm_lab.dataset.extractor import Extractor
    from slm_lab.env.ecology.own_rules import WorldRule
    from slm_lab.experiment.assembly.spec import Spec, load_spec, make_spec
    from slm_lab.experiment.runs.search.experiment import Experiment
    from slm_lab.experiment.runs.trial import Session, Trial, get_session_data
    from slm_lab.experiment.session.callback import Callback
    from slm_lab.rollout.policy import load_policy
    from slm_lab.space.volume import nanflatten, ndenumerate_nonan
    from slm_lab.spec.errors import RunError, SpecError
    from slm_lab.storage.saved_run import load_run

__all__ = [
    "Algorithm",
    "AlgorithmSettings",
    "Callback",
    "Display",
    "Experiment",
    "Extractor",
    "Learner",
    "Memory",
    "MemorySettings",
    "Net",
    "NetSettings",
    "OffPolicySettings",
    "RunError",
    "Session",
    "Spec",
    "SpecError",
    "TrainedRun",
    "Trial",
    "WorldRule",
    "get_session_data",
    "load_policy",
    "load_run",
    "load_spec",
    "make_spec",
    "nanflatten",
    "ndenumerate_nonan",
    "open_run",
    "train",
    "write_report",
]

_HOMES = {
    "agent.algorithm.base": ("Algorithm", "AlgorithmSettings"),
    "agent.algorithm.learner": ("Learner",),
    "agent.memory.base": ("Memory", "MemorySettings"),
    "agent.net.base": ("Net", "NetSettings"),
    "agent.training.pace": ("OffPolicySettings",),
    "analysis.report": ("write_report",),
    "api.run": ("TrainedRun", "open_run"),
    "api.training": ("train",),
    "experiment.session.callback": ("Callback",),
    "env.ecology.own_rules": ("WorldRule",),
    "cli.progress": ("Display",),
    "dataset.extractor": ("Extractor",),
    "experiment.runs.search.experiment": ("Experiment",),
    "experiment.assembly.spec": ("Spec", "load_spec", "make_spec"),
    "experiment.runs.trial": ("Session", "Trial", "get_session_data"),
    "rollout.policy": ("load_policy",),
    "space.volume": ("nanflatten", "ndenumerate_nonan"),
    "spec.errors": ("RunError", "SpecError"),
    "storage.saved_run": ("load_run",),
}


def __dir__() -> list[str]:
    """For completion in a notebook."""
    return __all__


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"slm_lab.{module}"), name)
    raise AttributeError(f"module 'slm_lab' has no attribute {name!r}")
