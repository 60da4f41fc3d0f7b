"""The hook that calls a session's callbacks, and keeps their state."""

from functools import partial
from typing import Any

from slm_lab.experiment.session.callback import Callback, Episode, Row, build_callbacks
from slm_lab.experiment.session.hooks import Hook
from slm_lab.experiment.session.journal import Journal
from slm_lab.experiment.session.session import BaseSession
from slm_lab.space.group import Group
from slm_lab.space.logs import episode_metrics
from slm_lab.space.rows import Columns
from slm_lab.storage.attributes.members import View
from slm_lab.storage.attributes.snapshots import Attributes, Snapshot, attribute_names


class _CallbackView(View):
    """Leaves out what is `transient`, and the session with its parts, which are saved by other means."""

    def members(self, holder: Any) -> dict[Any, Any] | None:
        members = super().members(holder)
        if members is None:
            return {} if isinstance(holder, Callback) else None
        left_out = {name for kind in type(holder).__mro__ for name in vars(kind).get("transient", ())}
        return {name: value for name, value in members.items() if name not in left_out and not _is_the_labs(value)}

    def is_component(self, holder: Any) -> bool:
        return isinstance(holder, Callback)


def _is_the_labs(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("slm_lab", "logging") and not isinstance(value, Episode)


class Calling(Hook):
    """It goes after the hooks that write rows. Each call comes at a tick that the spec and the seed alone decide."""

    def __init__(self, session: BaseSession, journal: Journal) -> None:
        self._session, entries = session, session.meta.callbacks
        self._callbacks = build_callbacks(entries, session.meta.max_session == 1 and not session.in_search)
        self._names = [entry.name for entry in entries]
        self._attributes = [Attributes(callback, {}, _CallbackView()) for callback in self._callbacks]
        self._hearing = [
            callback for callback in self._callbacks if type(callback).on_episode is not Callback.on_episode
        ]
        self._episodes: list[tuple[Group, Columns]] = []
        self._rows: dict[str, list[Row]] = {"train": [], "eval": []}
        if self._callbacks:
            journal.listener = self._take_rows
        if self._hearing:
            session.loop.after_tick = self._tell_of_episodes
            session.aeb_space.on_add.append(self._listen_to)
            for group in session.aeb_space.groups:
                self._listen_to(group)

    def begin(self) -> None:
        for callback in self._callbacks:
            callback.on_start(self._session)

    def get_state(self) -> list[dict[str, Any]]:
        snapshots = (attributes.snapshot({}, with_unchanged=True) for attributes in self._attributes)
        return [
            {"name": name, "attributes": snapshot, "unsaved": attribute_names(list(snapshot.out_of_reach))}
            for name, snapshot in zip(self._names, snapshots, strict=True)
        ]

    def resume(self, state: list[dict[str, Any]]) -> None:
        """A callback that the checkpoint knows sees its saved state in `on_start`, and has that again afterwards."""
        known = list(state)
        for name, callback, attributes in zip(self._names, self._callbacks, self._attributes, strict=True):
            saved = next((known.pop(index) for index, entry in enumerate(known) if entry["name"] == name), None)
            if saved is None:
                callback.on_start(self._session)
                continue
            snapshot = Snapshot.of(saved["attributes"])
            attributes.load(snapshot)
            with self._session.unchanged():
                callback.on_start(self._session)
            missed = [path for path in attributes.load(snapshot) if path in snapshot.entries]
            if lost := ", ".join(filter(None, [attribute_names(missed), saved["unsaved"], *snapshot.lost])):
                advice = "If they affect the run, the resume is not exact. If not, name them in its `transient`."
                text = f"{type(callback).__name__} resumes without its {lost}, which cannot be saved. {advice}"
                self._session.caveats.add("inexact_resume", text)

    def on_start(self, session: BaseSession) -> None:
        self.on_pause(session)

    def on_pause(self, session: BaseSession) -> None:
        self._tell_of_episodes()
        for table, method in (("train", "on_log"), ("eval", "on_eval")):
            rows, self._rows[table] = self._rows[table], []
            for callback in self._callbacks if rows else ():
                getattr(callback, method)(session, [dict(row) for row in rows])

    def on_end(self, session: BaseSession) -> None:
        self.on_pause(session)
        for callback in self._callbacks:
            callback.on_end(session)

    def _listen_to(self, group: Group) -> None:
        group.assembler.listener = partial(self._take_episodes, group)

    def _take_episodes(self, group: Group, block: Columns) -> None:
        self._episodes.append((group, block))

    def _take_rows(self, table: str, block: Columns) -> None:
        cells = zip(*(column.tolist() for column in block.values()), strict=True)
        self._rows[table] += [dict(zip(block, row, strict=True)) for row in cells]

    def _tell_of_episodes(self) -> None:
        if not self._episodes:
            return
        blocks, self._episodes = self._episodes, []
        for group, block in blocks:
            metrics = episode_metrics(block, group.info_keys)
            columns = (block[name].tolist() for name in ("row", "frame", "length", "total_reward", "terminated"))
            for index, (row, frame, length, total_reward, terminated) in enumerate(zip(*columns, strict=True)):
                info = {name: float(column[index]) for name, column in metrics.items()}
                b = group.slots[row // group.copies]
                episode = Episode(group.a, group.e, b, frame, int(length), total_reward, terminated, info)
                for callback in self._hearing:
                    callback.on_episode(self._session, episode)
