"""The LightningModule. One `training_step` is one optimizer step, and reads from top to bottom."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.profiler import record_function

from videodit.config.identity import training_keys
from videodit.config.serving import method_traits
from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.chunks import Chunk
from videodit.core.console import console, warn
from videodit.core.errors import RunError, UserError
from videodit.core.seeding import derive_seed
from videodit.lora.layer import packed_layers
from videodit.methods.method import STUDENT, compute_loss
from videodit.models.blocks.wrap import eagerly
from videodit.models.denoiser import Denoiser
from videodit.parallel.strategy import StepEngine, Update
from videodit.runs.record import Record
from videodit.runs.start_weights import run_ids
from videodit.training.auto_checkpointing import choose_level, stepping_down
from videodit.training.context import RunContext
from videodit.training.held_out import HeldOutError
from videodit.training.role_state import RoleState, build_role
from videodit.training.validation import ValidationBatch, validate


class TrainingModule(LightningModule):
    """The steps of a run. `videodit.VideoModule` adds what a user's own Trainer needs.

    Attributes:
        config: The run's config.
        step: How many steps the run has taken, which is also `trainer.global_step`.
        denoisers: The model of each of the method's roles. `student` is the one that is served.
    """

    context: RunContext

    def __init__(self, config: Config) -> None:
        super().__init__()
        if not isinstance(config, Config):
            raise UserError("VideoModule takes a config: use VideoModule(videodit.compose([...]))")
        self.automatic_optimization = False
        self.config = config
        self.denoisers: Any = nn.ModuleDict()
        self.role_states: dict[str, RoleState] = {}
        self.step = self.bad_steps = self._step_begun = 0
        self.dense_steps = config.dense_steps
        self.checkpointing_level: float | None = None
        self.updates: dict[str, Update] = {}
        """The updates of the roles that have stepped in the step under way."""
        self.is_updating = False
        """Whether an optimizer step is under way, which cannot be taken a second time."""
        self.held_out: dict[str, float] = {}
        """With `validation.keep_best`, the errors so far, as `Record.held_out` has them."""
        self._held_out_error: HeldOutError | None = None
        self._end: int | None = None
        self._base_digests: dict[str, str] = {}

    @property
    def student(self) -> Denoiser:
        """The denoiser that is validated and exported."""
        return self.denoisers[STUDENT]

    @property
    def callbacks(self) -> list[Callback]:
        """The callbacks of the Trainer that runs this module."""
        return self.trainer.callbacks  # type: ignore[attr-defined]

    @property
    def last_step(self) -> int:
        """The step that the run ends with: `trainer.max_steps`, unless `end_at` names another."""
        return self.config.trainer.max_steps if self._end is None else self._end

    @property
    def stopped_early(self) -> bool:
        """Whether a callback has ended the run before `trainer.max_steps`."""
        return self.last_step < self.config.trainer.max_steps

    def end_at(self, step: int) -> None:
        self._end = step

    def due(self, every: int) -> bool:
        """Return whether the step just taken is a multiple of `every`, or the run's last."""
        return every > 0 and (self.step % every == 0 or self.step == self.last_step)

    def logs_at(self, step: int) -> bool:
        """Return whether a step gets a row of metrics under `log.every`."""
        every, is_special = self.config.log.every, step in (1, self.last_step) or self.bad_steps > 0
        return every > 0 and (step % every == 0 or is_special)

    def sync_global_step(self) -> None:
        """Set `trainer.global_step`, which would count each optimizer, and no skipped step."""
        counter = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
        counter.ready = counter.completed = self.step

    def set_next_lr(self) -> None:
        """Set the learning rates ahead of their step, so that callbacks see them in time."""
        for role_state in self.role_states.values():
            role_state.set_lr(self.step + 1)

    def log(self, *args: Any, batch_size: int | None = None, **options: Any) -> None:  # type: ignore[override]
        """Log as Lightning does. Every step weighs the same in a mean, unless `batch_size` says."""
        super().log(*args, batch_size=batch_size or 1, **options)  # type: ignore[misc]

    # Setting up

    def attach(self, context: RunContext) -> None:
        """Take the device, the ranks and the starting point that this launch trains with."""
        self.context, self.config = context, context.config
        self.checkpointing_level = choose_level(context)
        # With `trainer.epochs`, only the data could tell the run's length.
        self.dense_steps = self.config.dense_steps
        start = context.start
        if start.checkpoint:
            record = start.checkpoint.record
            self._resume(record.step, record.bad_steps, record.dense_steps)
            self._base_digests |= record.base_digests
            self.held_out = record.held_out if self.config.validation.keep_best is True else {}
        digest, base, trained = run_ids(
            self.config, start.checkpoint, start.weights, context.data_fingerprint
        )
        self._run_digest, self._ids = digest, (base, trained)
        if start.stopped:
            self.end_at(self.step)

    def configure_model(self) -> None:
        if self.denoisers:
            return
        if not hasattr(self, "context"):
            raise UserError(
                "VideoModule builds its model inside a Trainer: give the checkpoint to "
                "trainer.fit or trainer.validate as ckpt_path, and in a subclass's "
                "configure_callbacks, return those of super() too"
            )
        for name, role in self.config.method.roles().items():
            self.denoisers[name] = build_role(
                self.context, name, self.denoisers, self._base_digests, self.checkpointing_level
            )
            if role.trains:
                self.role_states[name] = RoleState(self.context, name, self.denoisers[name])

    def configure_optimizers(self) -> list[Optimizer]:
        return [role_state.step_engine.optimizer for role_state in self.role_states.values()]

    # One step

    @stepping_down
    def training_step(self, batches: list[Batch], batch_idx: int = 0) -> dict[str, Any]:
        """Take one step on this rank's micro-batches. Callbacks get its metrics as `outputs`."""
        self._begin_keeping_best()
        step = self._step_begun = self.step + 1
        self.updates = {}
        with self._step_context(step):
            for role in self.config.method.updates(step):
                role_state, optimizer = self.role_states[role], self._optimizer(role)
                step_engine, losses = role_state.step_engine, []
                self.denoisers[role].used.clear()
                for batch in batches:
                    with step_engine.micro_batch(last=batch is batches[-1]):
                        with record_function("forward"):
                            loss, terms = step_engine.forward(self._loss, role, batch)
                        with record_function("backward"):
                            self.manual_backward(loss / len(batches), step_engine)
                    losses.append(terms)
                    del loss  # and with it the graph
                with record_function("clip and step"):
                    step_engine.clip_gradients(losses, role_state.limits)
                    self.is_updating = True
                    self.updates[role] = role_state.step(optimizer, step)
                    self.is_updating = False
                self._zero_grad(step_engine)
        self._count(step)
        if self.held_out and (self.due(self.config.validation.every) or step == self.last_step):
            self._keep_if_best()
        return self._log_metrics()

    def backward(self, loss: Tensor, step_engine: StepEngine) -> None:  # type: ignore[override]
        """Run the strategy's backward pass. Lightning calls it between its backward hooks."""
        step_engine.backward(loss)

    def validation_step(self, batch: ValidationBatch, batch_idx: int = 0) -> dict[str, float]:
        """Sample and score all validation clips. Callbacks get the scores as `outputs`."""
        self._begin_keeping_best()
        # With the quantized forward pass, which would be served, unless calibration is to follow.
        rounds = self.config.lora_rounding != "after"
        with self.role_states[STUDENT].served_weights(), self.student.quantizing(rounds):
            scores = validate(self.student, batch, self.context, self.step, self._previews(batch))
        if self.held_out.get("latest_step") == self.step:
            scores["val/held_out_error"] = self.held_out["latest"]
        self.log_dict(_as_tensors(scores))
        return scores

    def on_validation_model_zero_grad(self) -> None:
        """Do nothing: each step has had its StepEngine clear the gradients, in its own way."""

    # Checkpoints

    def record(self) -> Record:
        """Return what a checkpoint or an export of this step says about the run."""
        context = self.context
        return Record(
            step=self.step,
            dense_steps=self.dense_steps,
            config=self.config.model_dump(mode="json"),
            training_keys=training_keys(self.config),
            data_fingerprint=context.data_fingerprint,
            run_digest=self._run_digest,
            given=context.start.given,
            models=context.models,
            quantized_layers={name: list(self.student.prepared[name]) for name in context.models},
            rounded_layers={
                name: packed_layers(self.student.get_submodule(name)) for name in context.models
            },
            ranks=context.world.size,
            batch_was_default=bool(context.start.global_batch_size)
            or self.config.data.global_batch_size is None,
            bad_steps=self.bad_steps,
            scores=context.logger.numbers_at(self.step),
            origin=context.start.origin,
            dashboard_id=context.logger.run_id,
            base=context.start.base,
            base_digests=self._base_digests,
            base_ids=self._ids[0],
            trained_ids=self._ids[1],
            method_traits=method_traits(self.config.method),
            code=context.code,
            calibration=context.start.calibration,
            folds=context.start.folds,
            held_out=self.held_out,
            stopped_by=context.callbacks if self.stopped_early else None,
            folder=context.folder.store.location,
            inputs=context.start.inputs,
        )

    @property
    def is_sound(self) -> bool:
        """Whether its state is still that of `step`, and so could be saved after an error."""
        is_half_updated = self.is_updating or (self.updates and self._step_begun > self.step)
        return not (is_half_updated or self.bad_steps)

    def checkpoint_parts(self) -> dict[str, Iterable[Chunk]]:
        """Return this rank's share of all that training changes. A frozen role is built anew."""
        shares = (role_state.checkpoint_parts() for role_state in self.role_states.values())
        return {name: part for share in shares for name, part in share.items()}

    def _resume(self, step: int, bad_steps: int, dense_steps: int) -> None:
        self.step, self.bad_steps = step, bad_steps
        # Raising max_steps moves a fractional start of QAT, but must not undo one that has passed.
        if step > dense_steps:
            self.dense_steps = dense_steps

    # The parts of a step

    @contextmanager
    def _step_context(self, step: int) -> Iterator[None]:
        """Seed a step, and turn on the quantization and the calibration that are due in it."""
        config, student, world = self.config, self.student, self.context.world
        for denoiser in self.denoisers.values():
            denoiser.forwards = denoiser.backwards = 0
        # For what cannot draw from a slot, such as dropout: it repeats on a resume. Ranks that
        # split the weights hold copies of the same activations, and must drop the same ones.
        stream = world.rank // self.context.mesh.tensor.size
        torch.manual_seed(derive_seed(config.seed, "step", step, stream))

        window, observed = config.precision.static_scale_steps(config.trainer.max_steps), []
        if window and step >= window.start:
            trained = (student.prepared[expert] for expert in student.trained)
            observed = [prepared for prepared in trained if not prepared.calibrated]
        with (
            student.quantizing(step > self.dense_steps),
            student.at_sparsity(config.sparsity_at(step)),
            eagerly(bool(observed)),
        ):
            with ExitStack() as stack:
                for prepared in observed:
                    largest = prepared.observing(lambda t: torch.stack(world.all_gather(t)).amax(0))
                    stack.enter_context(largest)
                yield
            if step >= window.stop - 1:
                for prepared in observed:
                    prepared.freeze_scales()

    def _previews(self, batch: ValidationBatch) -> bool:
        """Return whether this validation samples. Each does if anything goes by their scores."""
        config = self.config
        if config.validation.preview_share is None or self.step == self.last_step:
            return True
        watched = [config.checkpoint.best, *(getattr(c, "monitor", None) for c in self.callbacks)]
        if any(re.match("val/(?!loss|held_out)", str(metric)) for metric in watched):
            return True
        is_fitting = self.trainer.state.fn == "fit"
        return not is_fitting or self.step in config.preview_steps(len(batch.clips))

    def _begin_keeping_best(self) -> None:
        """Once in a launch, prepare the held-out error, and measure the start if that is new."""
        if self.config.validation.keep_best is not True or self._held_out_error:
            return
        clips = vars(self.trainer)["datamodule"].validation_set
        self._held_out_error = HeldOutError(self.denoisers, self.context, clips)
        if not self.held_out:
            self._keep_if_best()

    def _keep_if_best(self) -> None:
        """Measure the held-out error, and keep this step's weights for the export if it fell."""
        assert self._held_out_error
        student = self.role_states[STUDENT]
        with student.served_weights(), self.student.quantizing(True):
            error = self._held_out_error.measure()
        found = {"start": error} | self.held_out | {"latest": error, "latest_step": self.step}
        if not self.held_out or error < found["best"]:
            student.keep_as_best()
            found |= {"best": error, "best_step": self.step}
        self.held_out = found
        console.print(
            f"Held-out error at step {self.step:,}: {error:.4g}. The best is {found['best']:.4g}, "
            f"at step {found['best_step']:,}"
        )

    def _loss(self, role: str, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        return compute_loss(self.config.method, role, self.denoisers, self.config.task, batch)

    def _optimizer(self, role: str) -> Any:
        """Return Lightning's wrapper of a role's optimizer, whose step fires the hooks."""
        wrappers: Any = self.optimizers()  # a lone one comes without its list
        return (
            wrappers[list(self.role_states).index(role)] if len(self.role_states) > 1 else wrappers
        )

    def _zero_grad(self, step_engine: StepEngine) -> None:
        self.sync_global_step()  # for the hooks of the next role
        for callback in self.callbacks:  # under manual optimization, Lightning does not
            callback.on_before_zero_grad(self.trainer, self, step_engine.optimizer)
        step_engine.zero_grad()

    def _count(self, step: int) -> None:
        """Count the step, and stop the run if too many in a row were not finite."""

        def report() -> None:
            what = f"step {step} has loss {bad[0].loss:g} and gradient norm {bad[0].grad_norm:g}"
            if self.bad_steps > self.config.trainer.max_bad_steps:
                raise RunError(
                    f"{what}, which makes {self.bad_steps} in a row that were not finite and not "
                    "applied, so the run has stopped: try a lower optim.lr"
                )
            warn(f"{what}, and is skipped")

        bad = [update for update in self.updates.values() if not update.is_finite]
        self.bad_steps = self.bad_steps + 1 if bad else 0
        if bad:
            self.context.world.on_rank_zero(report)
        self.step = step
        self.sync_global_step()

    def _log_metrics(self) -> dict[str, Any]:
        """Log the step's metrics, and return them with the `loss` that callbacks look for."""
        metrics: dict[str, Any] = {"train/lr": self.role_states[STUDENT].lr}
        if self.config.model.sparse_attention():
            metrics["train/sparsity"] = self.config.sparsity_at(self.step)
        for role, update in self.updates.items():
            values: dict[str, Any] = {"skipped": 1}
            if update.is_finite:
                values = update._asdict()
                values |= values.pop("terms")
                denoiser, labels = self.denoisers[role], self.config.model.expert_labels
                if len(denoiser.trained) > 1:
                    values |= {f"loss/{labels[expert]}": update.loss for expert in denoiser.used}
            values["lr"] = self.role_states[role].lr
            prefix = "train/" if role == STUDENT else f"train/{role}/"
            metrics |= {prefix + key: value for key, value in values.items()}
        shown = "train/loss" if self.trainer.progress_bar_callback else None
        for key, value in _as_tensors(metrics).items():
            self.log(key, value, prog_bar=key == shown)
        if self.updates:
            main = self.updates.get(STUDENT) or next(iter(self.updates.values()))
            metrics["loss"] = torch.tensor(main.loss)
        return metrics


def _as_tensors(numbers: Mapping[str, float]) -> dict[str, Tensor]:
    """Lightning would round plain numbers to fp32, and wait for the GPU to take each of them."""
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in numbers.items()}


class RunCallback(Callback):
    """A Lightning `Callback` whose three extra hooks take the `VideoModule` alone."""

    def before_training(self, module: TrainingModule) -> None:
        """Called before a launch's first step. `module.step` is 0, or the step it resumes from."""

    def after_step(
        self, module: TrainingModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        """Called when `module.step` has been taken, with its metrics and this rank's batches.

        Under `videodit.train` that is after the step's validation and checkpoint. A callback that
        has a `state_dict` is called before the checkpoint, so that the state includes the step.
        """

    def after_training(self, module: TrainingModule) -> None:
        """Called when the run has finished, and not after an error or a signal."""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.before_training(pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.after_training(pl_module)


def step_metrics(outputs: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers among the outputs of `training_step`."""
    return {key: value for key, value in outputs.items() if key != "loss"}
