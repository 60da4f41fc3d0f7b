"""The sweep's cases for the lab's modes, from Python and from the command line."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lab import ROOT, timed
from sweep_bare import Bare
from sweep_meter import Case, Job
from sweep_training import CAR, HIDDEN, SHAPES, Block, least_training, spec_of

import slm_lab
from slm_lab.experiment.runs.extraction import extract

Command = tuple[list[Any], Callable[[Block], float]]  # arguments, and the baseline given the summary that they print
_CARDS, _LENGTH = "Blackjack-v1", SHAPES[CAR][-1]
_RANDOM_PLAY = 10_000  # the frames that measure a trial's baseline
_CORE = "torch, gymnasium, pydantic, typer"
_PLOTTING = f"{_CORE}, pandas, matplotlib.figure"
_FEATURES: dict[str, Block] = {
    "slm_lab.train": {},
    "slm_lab.train, with a callback": {"meta.callbacks": ["sweep_modes:Idle"]},
    "slm_lab.train, held out": {"env.eval": {"max_t": 100}},
    "slm_lab.train, with info keys": {"env.info_keys": [{"key": "costs.fuel", "reduce": "sum"}]},
}


class Idle(slm_lab.Callback):
    def on_episode(self, session: Any, episode: Any) -> None:
        pass


class Mode(NamedTuple):
    name: str
    size: int
    unit: str
    baseline: str
    imports: str  # those that a new process cannot avoid, unless the baseline is a process itself
    prepare: Callable[[int, Path], Command]


class ModeCases:
    """Runs and datasets that cases read are made in `scratch`, once."""

    def __init__(self, bare: Bare, scratch: Path) -> None:
        self._bare, self._scratch = bare, scratch

    def python(self) -> Iterator[Case]:
        yield Case("Session.run", 3000, "frames", "env + products + plots", self._session)
        for name, feature in _FEATURES.items():
            yield Case(name, 3000, "frames", "env + products + plots", partial(self._train_from_python, feature))
        yield Case("TrainedRun.evaluate", 10, "episodes", "env + products", self._evaluate_from_python)
        yield Case("Policy.act, sampled", 2000, "actions", "products", partial(self._ask, "act", {"sample": True}))
        yield Case("Policy.value", 500, "values", "products", partial(self._ask, "value", {}))
        yield Case("A search across environments", 2, "settings", "a worker's start + env + plots", self._paper)
        yield Case("Reading YAML", 20, "specs", "PyYAML", self._read_yaml)
        yield Case("Trial.run", 2, "sessions", "env + products + plots", self._trial)
        yield Case("Trial.resume", 20_000, "frames saved", "reading + env + plots", self._resume)
        yield Case("Experiment.run", 6, "trials", "a worker's start + env + plots", self._experiment)
        yield Case("load_policy", 10, "loads", "reading", self._load_policy)
        yield Case("Policy.act", 2000, "actions", "products", self._act)
        yield Case("load_run", 20_000, "frames saved", "reading", self._load_run)
        yield Case("write_report", 20_000, "frames saved", "reading + plots", self._write_report)
        yield Case("Extractor.statistics, random", 50, "episodes", "env", partial(self._statistics, False))
        yield Case("Extractor.statistics, a run", 10, "episodes", "env + products", partial(self._statistics, True))
        yield Case("Extractor.provider", 10, "batches", "a worker's start + env", self._provider)
        yield Case("Filling a replay", 200, "episodes", "h5py", self._fill)

    def command_line(self) -> Iterator[Case]:
        yield Case("--help", 1, "calls", "start", self._help, warms_up=False)
        for mode in (
            Mode("check", 30, "bodies", "", _CORE, self._check),
            Mode("train", 3000, "frames", "env + products + plots", _PLOTTING, self._train),
            Mode("train@RUN", 20_000, "frames saved", "reading + env + plots", _PLOTTING, self._train_on),
            Mode("search", 2, "trials", "a worker's start + env + plots", f"{_PLOTTING}, optuna", self._search),
            Mode("eval@RUN", 100, "episodes", "env + products", _CORE, self._eval),
            Mode("enjoy@RUN --video", 1, "episodes", "env + drawing + ffmpeg", _CORE, self._enjoy),
            Mode("export@RUN", 96, "units wide", "torch.onnx", "", self._export),
            Mode("extract", 200, "episodes", "env + h5py", "gymnasium, pydantic, typer, minari, h5py", self._extract),
            Mode("report@RUN", 20_000, "frames saved", "reading + plots", "pandas, matplotlib.figure", self._report),
        ):
            baseline = " + ".join(filter(None, ["start", mode.baseline]))
            yield Case(mode.name, mode.size, mode.unit, baseline, partial(self._command, mode), warms_up=False)

    def dataset(self, env: str, episodes: int = 20) -> Path:
        spec = spec_of("Random", env, 1)
        return self._made(f"{env} {episodes}", lambda out: extract(spec, None, out, episodes, None, 0))

    def _made(self, name: str, make: Callable[[Path], Any]) -> Path:
        if not (folder := self._scratch / name).exists():
            make(folder)
        return folder

    def _long_run(self, frames: int) -> Path:
        """A replay of this many frames, and nearly as many episodes."""
        changes = {"agent.algorithm.training_frequency": 4000, "env.num_envs": 40, "meta.eval_frequency": "auto"}
        return self._made(
            f"long {frames}", lambda out: slm_lab.Session(spec_of("DQN", _CARDS, frames, changes), out).run()
        )

    def _short_run(self, width: int = HIDDEN[1]) -> Path:
        spec = spec_of("PPO", CAR, 300, {"agent.net.hid_layers": [2 * width, width]})
        return self._made(f"short {width}", lambda out: slm_lab.Session(spec, out).run())

    def _least_run(self, spec: slm_lab.Spec, summary: Block) -> float:
        trials = len({session["trial"] for session in summary["sessions"]})
        training = sum(least_training(self._bare, spec, session) for session in summary["sessions"])
        return training + trials * _RANDOM_PLAY * self._frame(CAR) + self._bare.plots(Path(summary["run"]))

    def _least_resume(self, run: Path, summary: Block) -> float:
        playing = 100 * SHAPES[_CARDS][-1] * self._frame(_CARDS)
        return self._bare.reading(run.glob("t0/s0/**/*")) + playing + self._bare.plots(Path(summary["run"]))

    def _least_search(self, spec: slm_lab.Spec, summary: Block) -> float:
        return self._bare.start(_CORE) + self._least_run(spec, summary)

    def _least_report(self, run: Path, out: Path, _: Any) -> float:
        return self._bare.reading(run.glob("t0/s0/*.csv")) + self._bare.plots(out)

    def _frame(self, env: str) -> float:
        return self._bare.frame({"name": env})

    def _acting(self, rows: int) -> float:
        return self._bare.products([SHAPES[CAR][0], *HIDDEN, SHAPES[CAR][1]], rows)

    def _session(self, frames: int, out: Path) -> Job:
        spec = spec_of("PPO", CAR, frames)
        return Job(lambda: slm_lab.Session(spec, out).run(), partial(self._least_run, spec))

    def _train_from_python(self, feature: Block, frames: int, out: Path) -> Job:
        spec = spec_of("PPO", CAR, frames)
        overrides = {"meta": spec.written["meta"], **feature}
        work = partial(slm_lab.train, spec.written["env"], spec.written["agent"], out=out, overrides=overrides)
        return Job(lambda: work().summary, partial(self._least_run, spec))

    def _evaluate_from_python(self, episodes: int, _: Path) -> Job:
        step = self._bare.frame({"name": CAR}) + self._acting(1)
        run = slm_lab.open_run(self._short_run())
        return Job(lambda: run.evaluate(episodes=episodes), lambda played: played.length.sum() * step)

    def _ask(self, method: str, options: Block, calls: int, _: Path) -> Job:
        policy = slm_lab.load_policy(self._short_run())
        ask = partial(getattr(policy, method), policy.observation_space.sample(), **options)
        return Job(lambda: [ask() for _ in range(calls)], lambda _: calls * self._acting(1))

    def _paper(self, settings: int, out: Path) -> Job:
        names = [_CARDS, "FrozenLake-v1"]
        search = {"env.name__grid_search": names, "agent.name__grid_search": list(map(str, range(settings)))}
        spec = spec_of("Random", _CARDS, 500, {"search": search})
        playing = settings * sum(1000 * self._bare.frame({"name": name}) for name in names)
        return Job(
            lambda: slm_lab.Experiment(spec, out).run(),
            lambda _: self._bare.start(_CORE) + playing + self._bare.plots(out),
        )

    def _read_yaml(self, specs: int, out: Path) -> Job:
        out.mkdir()
        text = "".join(yaml.safe_dump({f"s{n}": spec_of("PPO", CAR, 1000).to_json()}) for n in range(specs))
        (out / "specs.yaml").write_text(text)
        return Job(
            lambda: slm_lab.load_spec(out / "specs.yaml", "s0"),
            lambda _: self._bare.once(partial(yaml.safe_load, text)),
        )

    def _trial(self, sessions: int, out: Path) -> Job:
        spec = spec_of("PPO", CAR, 600, {"meta.max_session": sessions})
        return Job(lambda: slm_lab.Trial(spec, out).run(), partial(self._least_run, spec))

    def _resume(self, frames: int, out: Path) -> Job:
        run, longer = self._long_run(frames), {"env.max_frame": frames + 40}
        return Job(lambda: slm_lab.Trial.resume(run, longer, out=out).run(), partial(self._least_resume, run))

    def _experiment(self, trials: int, out: Path) -> Job:
        spec = _search_spec(trials)
        return Job(lambda: slm_lab.Experiment(spec, out).run(), partial(self._least_search, spec))

    def _load_policy(self, loads: int, _: Path) -> Job:
        run = self._short_run()
        files = [run / "summary.json", run / "t0/s0/checkpoint/best.safetensors"] * loads
        return Job(
            lambda: sum(bool(slm_lab.load_policy(run)) for _ in range(loads)), lambda _: self._bare.reading(files)
        )

    def _act(self, actions: int, _: Path) -> Job:
        policy = slm_lab.load_policy(self._short_run())
        observation = policy.observation_space.sample()
        return Job(lambda: [policy.act(observation) for _ in range(actions)], lambda _: actions * self._acting(1))

    def _load_run(self, frames: int, _: Path) -> Job:
        run = self._long_run(frames)
        return Job(
            lambda: slm_lab.load_run(run, "episodes"), lambda _: self._bare.reading([run / "t0/s0/episodes.csv"])
        )

    def _write_report(self, frames: int, out: Path) -> Job:
        run = self._long_run(frames)
        return Job(lambda: slm_lab.write_report(run, out=out), partial(self._least_report, run, out))

    def _statistics(self, saved: bool, episodes: int, _: Path) -> Job:
        policy = self._short_run() if saved else None

        def work() -> int:
            with slm_lab.Extractor(CAR, policy, seed=0, workers=1) as extractor:
                return extractor.statistics(episodes)["length"].sum()

        return Job(work, lambda frames: frames * (self._frame(CAR) + saved * self._acting(1)))

    def _provider(self, batches: int, _: Path) -> Job:
        def work() -> int:
            with slm_lab.Extractor(CAR, seed=0, workers=1) as extractor, extractor.provider(1000, batches) as provider:
                return sum(len(batch.first) for batch in provider)

        return Job(work, lambda frames: self._bare.start("gymnasium") + frames * self._frame(CAR))

    def _fill(self, episodes: int, _: Path) -> Job:
        data = self.dataset(_CARDS, episodes)
        spec = spec_of("BehaviorCloning", _CARDS, 1, {"agent.memory.dataset": str(data)})

        def work() -> None:
            with closing(slm_lab.Session(spec)) as session:
                session.begin()

        return Job(work, lambda _: self._bare.hdf5(data))

    def _help(self, calls: int, _: Path) -> Job:
        def work() -> None:
            for _ in range(calls):
                subprocess.run([sys.executable, ROOT / "run_lab.py", "--help"], check=True, capture_output=True)

        return Job(work, lambda _: calls * self._bare.start("typer"))

    def _command(self, mode: Mode, size: int, out: Path) -> Job:
        arguments, baseline = mode.prepare(size, out)
        command = [sys.executable, str(ROOT / "run_lab.py"), *map(str, arguments), "--json"]
        return Job(
            lambda: timed(command)[0],
            lambda summary: (self._bare.start(mode.imports) if mode.imports else 0) + baseline(summary),
        )

    def _check(self, bodies: int, out: Path) -> Command:
        spec = spec_of("PPO", CAR, 10**6, {"body.num": bodies, "agent.share_weights": False, "env.num_envs": 1})
        return [*_saved(spec, out), "check"], lambda _: 0

    def _train(self, frames: int, out: Path) -> Command:
        spec = spec_of("PPO", CAR, frames)
        return [*_saved(spec, out), "train", "--out", out], partial(self._least_run, spec)

    def _train_on(self, frames: int, out: Path) -> Command:
        run = self._long_run(frames)
        return [f"train@{run}", "--set", f"env.max_frame={frames + 40}", "--out", out], partial(self._least_resume, run)

    def _search(self, trials: int, out: Path) -> Command:
        spec = _search_spec(trials)
        return [*_saved(spec, out), "search", "--out", out], partial(self._least_search, spec)

    def _eval(self, episodes: int, _: Path) -> Command:
        arguments = [f"eval@{self._short_run()}", "--episodes", episodes]
        return arguments, lambda _: _LENGTH * (episodes * self._frame(CAR) + self._acting(episodes))

    def _enjoy(self, episodes: int, out: Path) -> Command:
        arguments = [f"enjoy@{self._short_run()}", "--episodes", episodes, "--video", out.with_suffix(".mp4")]
        shorter = ["--set", "meta.eval_max_t=40"]
        return arguments + shorter, lambda _: self._bare.video(CAR, 40 * episodes, out.with_suffix(".bare.mp4"))

    def _export(self, width: int, out: Path) -> Command:
        widths = [SHAPES[CAR][0], 2 * width, width, SHAPES[CAR][1]]
        return [f"export@{self._short_run(width)}", "--out", out], lambda _: self._bare.export(widths)

    def _extract(self, episodes: int, out: Path) -> Command:
        arguments = [*_saved(spec_of("Random", _CARDS, 1), out), "extract", "--episodes", episodes, "--out", out]
        return arguments, lambda summary: summary["frames"] * self._frame(_CARDS) + self._bare.hdf5(out, write=True)

    def _report(self, frames: int, out: Path) -> Command:
        run = self._long_run(frames)
        return [f"report@{run}", "--out", out], partial(self._least_report, run, out)


def _search_spec(trials: int) -> slm_lab.Spec:
    search = {"agent.net.optim_spec.lr__loguniform": [1e-4, 1e-2], "agent.algorithm.gamma__uniform": [0.9, 1]}
    changes = {"search": search, "meta.max_trial": trials, "meta.leaders": 1, "meta.leader_sessions": 1}
    return spec_of("PPO", CAR, 300, changes)


def _saved(spec: slm_lab.Spec, beside: Path) -> tuple[Path, str]:
    """The arguments that name a spec."""
    path = beside.with_suffix(".json")
    path.write_text(json.dumps({spec.name: spec.written}))
    return path, spec.name
