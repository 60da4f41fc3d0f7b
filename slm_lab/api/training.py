"""`slm_lab.train`, which builds a spec from its arguments and runs it as a trial or a search."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slm_lab.api.naming import Naming
from slm_lab.api.run import TrainedRun, carry_out, experiment_class, held_out_keys, unrecorded_arguments
from slm_lab.cli.progress import Display
from slm_lab.env.gymnasium.lookup import ADD_KIND
from slm_lab.experiment.assembly.spec import make_spec
from slm_lab.experiment.runs.trial import Trial
from slm_lab.spec.errors import SpecError, show, suggest
from slm_lab.spec.given import giving
from slm_lab.spec.other_names import lab_key_advice
from slm_lab.storage.run_folder import check_free

_KEYWORDS = ("frames", "seed", "seeds", "eval_env", "callbacks", "search", "out", "overrides")


def train(
    env: Any,
    algorithm: Any = "PPO",
    *,
    frames: float | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    eval_env: Any = None,
    callbacks: Any = (),
    search: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    **unknown: object,
) -> TrainedRun:
    """Train an agent, write its run folder, and return the run.

    Args:
        env: An id, a class, a function that makes an environment, an instance, or a spec's `env` block.
        algorithm: A name, a class, an `algorithm` block or a whole `agent` block.
        frames: The budget: environment steps, summed over all copies of the environment.
        seed: The source of all randomness. By default the lab draws one, and records it.
        seeds: How many seeds to train.
        eval_env: A held-out environment to score on, in any of the forms of `env`.
        callbacks: Callbacks, as instances, classes, names or blocks.
        search: A spec's `search` block. The run is then a search.
        out: The run folder. By default it is a new folder in `data/`.
        overrides: Any other keys of the spec by their paths, as in `{"agent.net.hid_layers": [128, 128]}`.
        **unknown: Any other keyword is an error, whose message suggests what to write instead.
    """
    for name in unknown:
        advice = f"{lab_key_advice(name)} Set it in overrides." if lab_key_advice(name) else suggest(name, _KEYWORDS)
        raise TypeError(f"train takes no argument {show(name)}. {advice}")
    if not isinstance(seeds, int | None):
        raise SpecError(f"seeds is how many seeds to train, got {show(seeds)}. They are all derived from seed=.")
    if out:
        check_free(Path(out).expanduser())
    naming = Naming()
    blocks: dict[str, Any] = {"agent": naming.agent_block(algorithm or "PPO"), "env": naming.env_block(env)}
    keys = {
        "env.max_frame": frames,
        "env.eval": None if eval_env is None else held_out_keys(naming.env_block(eval_env, "eval_env")),
        "meta.seed": seed,
        "meta.max_session": seeds,
        "meta.callbacks": naming.callbacks(callbacks or ()) or None,
        "search": search and naming.search_block(search),
    }
    changes = {path: value for path, value in keys.items() if value is not None} | naming.overrides(overrides)
    if not {"max_frame", "max_generation"} & {*blocks["env"], *(path.rpartition(".")[2] for path in changes)}:
        raise TypeError("train needs a budget, as in frames=100_000")
    with giving(naming.objects), Display() as display:
        try:
            work = _prepare(blocks, changes, out)
        except SpecError as error:  # only looking up an id, or calling a function, tells what it makes
            if ADD_KIND not in str(error) or "kind" in blocks["env"]:
                raise
            work = _prepare(blocks, {"env.kind": "pettingzoo"} | changes, out)
        folder = carry_out(work, display)
    return TrainedRun(folder, naming.objects, unrecorded_arguments(work.spec.env), trust=True)


def _prepare(blocks: dict[str, Any], changes: dict[str, Any], out: str | Path | None) -> Any:
    names = (str(block.get("name")).rpartition(":")[2] for block in (blocks["agent"]["algorithm"], blocks["env"]))
    spec = make_spec(blocks, "_".join(names).lower(), overrides=changes)
    if not spec.search:
        return Trial(spec, out)
    return experiment_class()(spec, out)
