"""Write spec-reference.md from the settings models: python docs/make_reference.py"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from slm_lab.agent.algorithm.base import ALGORITHMS
from slm_lab.agent.blocks import BonusSettings, LeagueSettings
from slm_lab.agent.evolution.nes.settings import CompressorSettings
from slm_lab.agent.memory.base import MEMORIES
from slm_lab.agent.net.base import NETS, LayerSettings
from slm_lab.agent.schedules import Schedule
from slm_lab.agent.settings import AgentSettings
from slm_lab.agent.start import StartSettings
from slm_lab.compute import optimizers
from slm_lab.dataset.settings import ExtractSettings
from slm_lab.env.base import EnvSettings
from slm_lab.env.ecology.settings import EcologySettings
from slm_lab.env.gymnasium.settings import GymnasiumSettings
from slm_lab.env.info_keys import InfoKey
from slm_lab.env.pettingzoo.settings import PettingZooSettings
from slm_lab.env.settings import SteppedSettings
from slm_lab.env.unity.settings import UnitySettings
from slm_lab.experiment.assembly.meta import MetaSettings
from slm_lab.experiment.assembly.objective import Objective, Pruner
from slm_lab.space.layout import BodySettings

PAGE = Path(__file__).with_name("spec-reference.md")


def code(value: Any) -> str:
    if isinstance(value, Schedule):
        value = value.start_val if value.name == "no_decay" else value.model_dump(exclude_defaults=True)
    return f"`{json.dumps(to_jsonable_python(value))}`"


def table(title: str, model: Any, omit: Iterable[str] = (), note: str = "") -> str:
    rows = []
    for key, field in model.model_fields.items():
        if key not in omit:
            default = "required" if field.is_required() else code(field.default)
            rows.append(f"| `{key}` | {default} | {' '.join((field.description or '').split())} |")
    body = "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]) if rows else "It has no keys of its own."
    return "\n\n".join(filter(None, [title, body, note]))


def components(registry: Any, omit: Iterable[str]) -> Iterable[str]:
    """A section for each settings model, under the names of all the components that share it."""
    sharing: dict[Any, list[str]] = {}
    for name in registry.built_in:
        sharing.setdefault(registry.find(name).Settings, []).append(name)
    for model, names in sharing.items():
        defaults = getattr(registry.find(names[0]), "defaults", {})
        note = "\n".join(
            f"- Default {'`net`, where it is convolutional' if key == 'ConvNet' else f'`{key}`'}: {code(block)}"
            for key, block in defaults.items()
        )
        yield table(f"### {', '.join(names)}", model, omit, note)


def render() -> str:
    written_out = optimizers.Adam, optimizers.AdamW, optimizers.RMSprop, optimizers.SGD
    arguments = {kind.__name__: kind(name="").model_dump(exclude={"name"}) for kind in written_out}
    sections = [
        "# Spec reference\n\nGenerated from the settings models by `python docs/make_reference.py`.",
        table("## env", EnvSettings, note=str(EnvSettings.__doc__)),
        table("### Gymnasium and PettingZoo", SteppedSettings, EnvSettings.model_fields),
        table("### kind: gymnasium", GymnasiumSettings, SteppedSettings.model_fields),
        table("### kind: pettingzoo", PettingZooSettings, SteppedSettings.model_fields),
        table("### kind: unity", UnitySettings, EnvSettings.model_fields),
        table("### kind: ecology", EcologySettings, EnvSettings.model_fields, str(EcologySettings.__doc__)),
        table("### env.info_keys", InfoKey, note=str(InfoKey.__doc__)),
        table("## body", BodySettings),
        table("## meta", MetaSettings),
        table("### meta.objective", Objective, note=str(Objective.__doc__)),
        table("### meta.pruner", Pruner, note=str(Pruner.__doc__)),
        table("## extract", ExtractSettings),
        table("## agent", AgentSettings),
        table("### agent.league", LeagueSettings),
        table("### agent.bonus", BonusSettings, note=str(BonusSettings.__doc__)),
        table("### agent.init_from", StartSettings, note=str(StartSettings.__doc__)),
        "## agent.algorithm\n\n`name` is one of these, or `module:Class`.",
        *components(ALGORITHMS, ["name"]),
        table("### NES: compressor", CompressorSettings, note=str(CompressorSettings.__doc__)),
        "## agent.memory\n\n`name` is one of these, or `module:Class`.",
        *components(MEMORIES, ["name"]),
        table(
            "## agent.net\n\nEvery built-in net has these keys. An algorithm may change their defaults.",
            LayerSettings,
            ["type"],
        ),
        *components(NETS, LayerSettings.model_fields),
        "### Optimisers that compile\n\n" + "\n".join(f"- {name}: {code(own)}" for name, own in arguments.items()),
        table("## Schedules", Schedule),
    ]
    return "\n\n".join(sections) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
