"""Telling whether training's copies of an environment have moved to another level than evaluation's."""

from contextlib import closing
from typing import Any

from slm_lab.env.random_play import RandomPlay, differing_channels
from slm_lab.env.settings import SteppedSettings
from slm_lab.storage.attributes.snapshots import Snapshot, attribute_names

_SEED = 0


def differing_level(settings: SteppedSettings, training: Any, evaluation: Any, steps: int) -> str:
    """The names of the attributes that set the two apart, if any do. Each is one copy's entry of `Env.carried`.

    A spare copy takes the attributes of each in turn. Those that outlive a reset make another level if the same seed
    and actions then give other episodes. So does a number that training alone has changed, and that play leaves as it
    is. A mere count of episodes does neither.
    """
    evaluated, trained = Snapshot.of(evaluation["now"]), Snapshot.of(training["now"]).without_generators()
    if not trained.differences(evaluated):
        return ""
    as_training = [evaluation, training | {"now": trained.get_state()}]
    with closing(RandomPlay(settings, _SEED)) as spare:
        as_evaluated, as_trained = _after_reset(spare, [evaluation]), _after_reset(spare, as_training)
        if not (outliving := as_trained.differences(as_evaluated)):
            return ""
    with closing(RandomPlay(settings, _SEED)) as spare:  # one that has never had training's attributes
        first, again, moved = (
            _given(spare, snapshots).play(_SEED, steps) for snapshots in ([evaluation], [evaluation], as_training)
        )
        if (differing_channels(first, moved) & ~differing_channels(first, again)).any():  # and not by chance
            return attribute_names(outliving)
        changing = as_trained.differences(Snapshot.of(spare.carried()["now"]))
    stayed = [path for path in outliving if path not in evaluated.entries and path not in changing]
    return attribute_names([path for path in stayed if isinstance(as_trained.entries[path].get("value"), int | float)])


def _given(play: RandomPlay, layers: list[Any]) -> RandomPlay:
    for carried in layers:
        play.env.take_carried([carried])
    return play


def _after_reset(play: RandomPlay, layers: list[Any]) -> Snapshot:
    _given(play, layers).reset(_SEED)
    return Snapshot.of(play.carried()["now"]).without_generators()
