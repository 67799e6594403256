"""One run from start to end: check everything, then lock the files, train and save."""

import contextlib
import math
import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from impala.actors.in_process import InProcessActor
from impala.actors.launcher import Launcher
from impala.actors.ray_pool import RayActors
from impala.actors.redis_pool import RedisActors
from impala.actors.scheduler import Actors
from impala.core.console import log, silenced
from impala.core.errors import InputError
from impala.core.machine import compute_settings
from impala.core.signals import StopSignal
from impala.envs.spaces import EnvSpec
from impala.evaluation.evaluator import Evaluator
from impala.experiment.changes import changes, implied_optimizer, same_task
from impala.experiment.config import RunConfig
from impala.experiment.job import Job, check_memory
from impala.experiment.resolve import merged, read_layers, resolve, saved_values
from impala.reporting.logs import Logs, Row
from impala.reporting.metrics import Metrics
from impala.reporting.wandb_sink import require_wandb
from impala.runtime.arguments import resumed_algorithm
from impala.runtime.learner_loop import Callback, LearnerLoop
from impala.settings.yaml_file import read_configs
from impala.storage import checkpoint as checkpoints
from impala.storage.init_from import init_from, with_torso_of
from impala.storage.replay_file import ReplayFile
from impala.storage.run_files import RunFiles, absolute
from impala.storage.saver import Saver
from impala.transport.host_weights import HostWeights


@dataclass(frozen=True)
class Result:
    """How a run ended. `reason` is the name of the limit that it reached, or callback."""

    reason: str
    step: int
    frames: int
    seconds: float
    score: float | None
    save_path: Path
    logdir: Path
    metrics: Row


def run_training(keywords: dict[str, Any], config: Any, callback: Callback | None) -> Result:
    config = read_configs(config)
    layers = read_layers(keywords | resumed_algorithm(keywords, config), config)
    given = merged(layers)
    files = RunFiles(given.get("save_path", RunConfig().save_path), given.get("load_path"))
    if "restore" in given and files.checkpoint is None:
        raise InputError(f"--restore: there is no checkpoint at {files.save_path}")
    if given.get("test"):
        raise InputError(
            "test does not train; use impala.load_policy, or --test on the command line"
        )
    with checkpoints.reading_contents() if files.checkpoint else contextlib.nullcontext():
        settings = resolve(layers, files.checkpoint)
    require_wandb(settings.run.wandb_project)
    logdir = files.choose_logdir(settings)
    job, run = Job.create(settings.updated(logdir=str(logdir))), settings.run
    if run.init_from and not files.checkpoint:
        job = Job(with_torso_of(absolute(run.init_from), job.settings), job.spec)
    with compute_settings(run.learner_threads, run.deterministic), silenced(run.silent):
        training = _Training(job, files)
        if notice := implied_optimizer(given, settings):
            log.info(notice)
        return training.run(callback)


class _Training:
    def __init__(self, job: Job, files: RunFiles) -> None:
        self._job, self._files, self._logdir = job, files, files.logdir
        self._network = network = job.build_network()
        self._layout = job.chunk_layout(network)
        check_memory(job.settings, network, self._layout)
        if job.settings.run.init_from and not files.checkpoint:
            init_from(absolute(job.settings.run.init_from), network, job.settings)
        self._learner = learner = job.build_learner(network, new_run=not files.checkpoint)
        self._acting = learner.acting_network or network
        self._metrics = Metrics(job.spec.frames_per_step, job.spec.tasks, job.settings.env.is_atari)
        self._stop = StopSignal()
        self._replay_file = ReplayFile(learner, files.run_id) if learner.saves_replay else None

    def run(self, callback: Callback | None) -> Result:
        files, settings, metrics = self._files, self._job.settings, self._metrics
        run = settings.run
        with contextlib.ExitStack() as stack:
            files.label(settings, files.checkpoint and files.checkpoint["config"])
            saved_actors = self._restore()
            exact = run.deterministic or settings.algorithm.repeatable
            self._weights = HostWeights(self._acting, exact)
            # Entered first, so that a second signal cannot cut the clean-up short.
            stack.enter_context(self._stop.listening())
            self._actors = stack.enter_context(contextlib.closing(self._connect_actors()))
            if saved_actors is not None:
                with checkpoints.reading_contents():
                    self._actors.load_state_dict(saved_actors)
            evaluator = stack.enter_context(contextlib.closing(Evaluator(self._job, self._acting)))
            checkpoints.require_readable(checkpoints.encode(self._checkpoint()))

            stack.enter_context(files.claim())
            self._saver = saver = Saver(files, metrics.step, run.checkpoint_steps)
            stack.callback(saver.close)
            # Saved before any log exists, so that the same command always finds its run.
            saver.save(self._checkpoint())
            self._logs = logs = Logs(
                self._logdir, metrics.step, settings.algorithm.extra_tags,
                settings.plain_values(), files.run_id, files.claim_logdir,
            )  # fmt: skip
            stack.callback(logs.close)
            self._introduce()

            loop = LearnerLoop(
                run, self._learner, self._weights, self._actors, metrics, logs, evaluator, callback
            )
            try:
                reason = loop.run(self._stop, self._save_in_background, self._save_last)
            finally:
                row = loop.finish()
                if loop.consistent:
                    self._save_last()
            self._actors.finish()
            evaluator.wait(metrics, logs, self._stop)
            self._stop.check()
        log.info(f"Finished: {reason.replace('_', ' ')}")
        return Result(
            reason, row["step"], row["frames"], row["seconds"], row["score"],
            files.save_path, self._logdir, row,
        )  # fmt: skip

    def _connect_actors(self) -> Actors:
        job, learner, step = self._job, self._learner, self._metrics.step
        run, shared = job.settings.run, (job, self._layout, self._weights.arrays)
        if run.redisserver:
            return RedisActors(*shared, learner.updates, learner, self._files.name_on_a_server())
        if run.ray_address:
            return RayActors(*shared, step, learner.updates, learner)
        if run.actors == 0:
            return InProcessActor(*shared, step, learner.updates, self._stop, learner)
        return Launcher(*shared, step, learner.updates, learner)

    def _restore(self) -> dict[str, Any] | None:
        """Load the checkpoint, if there is one, and return its actors' state if that is usable."""
        saved, self._files.checkpoint = self._files.checkpoint, None
        if saved is None:
            return None
        run = self._job.settings.run
        with checkpoints.reading_contents():
            if EnvSpec.from_dict(saved["env_spec"]) != self._job.spec:
                raise InputError(
                    f"{self._files.source} was trained on other observation or action spaces; "
                    "to start a new run, give it a --run_dir or --save_path of its own"
                )
            self._network.load_state_dict(saved["network"])
            self._learner.load_state_dict(saved["learner"])
            self._metrics.load_state_dict(saved["metrics"], saved["step"])
            before = saved_values(saved, run.algorithm)
        if not (is_same_task := same_task(before, self._job.settings)):
            self._metrics.forget_scores()
        self._report_changes(before)
        log.info(f"Resuming {self._files.source} at step {saved['step']:,}")
        if not is_same_task:
            log.info("The task has changed, so the score starts afresh.")
            return None
        if self._replay_file and "replay" not in saved["learner"]:
            self._replay_file.load(self._files.source, self._files.source_id)
        if not self._job.settings.takes_turns:
            return None
        sizes = ("deterministic", "actors", "envs_per_actor")
        if any(saved["config"][name] != getattr(run, name) for name in sizes):
            log.info("The checkpoint holds no state for these actors, so they start new episodes.")
            return None
        return saved["actors"]  # type: ignore[no-any-return]

    def _report_changes(self, before: dict[str, Any]) -> None:
        """A finished run with other settings is most likely a new run in an old one's place."""
        changed, source = changes(before, self._job.settings), self._files.source
        limit = self._limit_reached()
        if changed.learning and limit:
            raise InputError(
                f"{source} has already reached its {limit}, with other settings "
                f"({changed.learning}); give a new run its own --run_dir, or raise --{limit}"
            )
        if changed.learning:
            log.warning(f"resuming {source} with changed settings: {changed.learning}.")
        if changed.running:
            log.info(f"Changed for this resume: {changed.running}")
        if changed.sizes:
            log.info(f"Sizes now follow this machine: {changed.sizes}")

    def _limit_reached(self) -> str | None:
        run, metrics = self._job.settings.run, self._metrics
        reached = {
            "total_steps": metrics.step >= run.total_steps,
            "num_episodes": metrics.episodes >= (run.num_episodes or math.inf),
            "max_gradient_updates": self._learner.updates >= (run.max_gradient_updates or math.inf),
            "target_score": run.target_score is not None and metrics.has_reached(run.target_score),
        }
        return next(filter(reached.get, reached), None)

    def _score(self) -> tuple[bool, float] | None:
        """The rank of a checkpoint. A mean of under 20 episodes never beats a full one."""
        metrics = self._metrics
        return None if metrics.score is None else (metrics.has_full_score, metrics.score)

    def _checkpoint(self) -> dict[str, Any]:
        settings, step = self._job.settings, self._metrics.step
        return {
            "algorithm": str(settings.run.algorithm),
            "config": settings.plain_values(),
            "given": sorted(settings.given),
            "unset": settings.unset(),
            "step": step,
            "learner": self._learner.state_dict(),
            "network": self._acting.state_dict(),
            "env_spec": self._job.spec.to_dict(),
            "actors": self._actors.state_dict() if settings.takes_turns else None,
            "metrics": self._metrics.state_dict(),
            "run": self._files.describe(step) | {"score": self._score()},
        }

    def _save_in_background(self) -> None:
        self._saver.save_in_background(self._checkpoint())
        if self._job.settings.run.wandb_project:  # it only gets rows that a checkpoint holds
            self._saver.wait()
        self._logs.saved(self._saver.saved_step)
        if self._replay_file:
            self._replay_file.save(self._files.save_path, final=False)

    def _save_last(self) -> None:
        step, path = self._metrics.step, self._files.save_path
        self._saver.save_last(self._checkpoint())
        self._logs.saved(step)
        if self._replay_file:
            self._replay_file.save(path, final=True)
        log.info(f"Saved step {step:,} to {path}")

    def _introduce(self) -> None:
        settings, run = self._job.settings, self._job.settings.run
        beside_python = Path(sys.executable).with_name("tensorboard")
        on_path = shutil.which("tensorboard") or not beside_python.exists()
        tensorboard = "tensorboard" if on_path else _short(beside_python)
        each = f" with {run.envs_per_actor} environments each" * (run.envs_per_actor > 1)
        actors = f"{run.actors} actors{each}" if run.actors else "no actors here"
        if not run.actors and not run.redisserver:
            actors = "one process"
        log.info(
            f"Training {run.algorithm} on {settings.env.name}: {actors}, "
            f"learner on {next(self._network.parameters()).device.type}\n"
            f"Checkpoint:  {_short(self._files.save_path)}\n"
            f"Logs:        {_short(self._logdir)}\n"
            f"Watch with:  {shlex.quote(tensorboard)} --logdir {shlex.quote(_short(self._logdir))}"
        )
        if settings.takes_turns and not self._job.spec.saves_state:
            log.info(f"{settings.env.name} cannot save its state: a resume starts new episodes.")


def _short(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
