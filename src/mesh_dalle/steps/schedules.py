"""Values that change with the step, as float32 scalars. Step 0 is the first update."""

import math
from typing import Any

from mesh_dalle.config.loading import replace
from mesh_dalle.config.schema import Config, VaeConfig
from mesh_dalle.runtime.compat import cpu_session, tf

_KEYS = (
    *("lr", "warmup_steps", "lr_decay", "cooldown_fraction", "lr_decay_end", "lr_final_fraction"),
    *("temp_start", "temp", "temp_anneal_steps", "temp_schedule"),
)


def anneal(shape: str, start: float, end: float | tf.Tensor, step: tf.Tensor, steps: int) -> tf.Tensor:
    """From `start` at step 0 to `end` at `steps`, where it stays."""
    done = tf.clip_by_value(tf.cast(step, tf.float32) / steps, 0, 1) if steps > 0 else tf.constant(1.0)
    return end + (start - end) * ((1 + tf.cos(math.pi * done)) / 2 if shape == "cosine" else 1 - done)


def learning_rate(config: Config, step: tf.Tensor) -> tf.Tensor:
    warmup, final = config.warmup_steps, 1.0 if config.lr_decay == "none" else config.lr_final_fraction
    start = max(warmup, config.cooldown_start)
    decay = anneal(config.lr_decay, 1.0, final, step - start, max(1, config.lr_decay_end - start))
    rate = config.lr * anneal("linear", 0.0, 1.0, step + 1, warmup) * decay
    if rewarm := config.rewarm:
        return anneal("linear", rewarm.learning_rate, rate, step + 1 - rewarm.step, warmup or config.lr_decay_end // 20)
    return rate


def temperature(config: VaeConfig, step: tf.Tensor) -> tf.Tensor:
    scheduled = anneal(config.temp_schedule, config.temp_start, config.temp, step, config.temp_anneal_steps)
    if config.rewarm and config.rewarm.temperature:
        return tf.minimum(scheduled, max(config.rewarm.temperature, config.temp))
    return scheduled


def kl_weight(config: VaeConfig, step: tf.Tensor) -> tf.Tensor:
    return anneal("cosine", 0.0, config.kl_weight, step, config.kl_anneal_steps)


def average_decay(config: Config, step: tf.Tensor) -> tf.Tensor:
    """Short at first, so that the weights' average soon forgets their random start."""
    done = tf.cast(step, tf.float32)
    return tf.minimum(config.ema_decay, done / (done + 9))


def logged(config: Config, step: tf.Tensor) -> dict[str, tf.Tensor]:
    values = {"learning_rate": learning_rate(config, step)}
    if isinstance(config, VaeConfig) and config.quantizer == "gumbel":
        values["temperature"] = temperature(config, step)
    return values


def carried_on(old: Config, new: Config, step: int) -> Config:
    """`new`, for the steps after `step`, which `old` trained. Schedules follow `train_steps`, and must not jump back.

    The learning rate moves gradually from where it was, the temperature does not rise, and a discriminator stays on.
    """
    before, after = old.flat(), new.flat()
    changes: dict[str, Any] = {"rewarm": before.get("rewarm")}
    if type(old) is type(new) and any(before.get(key) != after.get(key) for key in _KEYS):
        with tf.Graph().as_default(), cpu_session() as session:
            reached = session.run(logged(old, tf.constant(step - 1)))
        changes["rewarm"] = {"step": step} | {name: float(value) for name, value in reached.items()}
        changes["rewarm"]["learning_rate"] *= min(1, new.lr / old.lr)  # a lower rate is wanted at once
        if before.get("temp_start") != after.get("temp_start"):  # which asks for another temperature
            changes["rewarm"].pop("temperature", None)
    if after.get("discriminator_start") == new.train_steps // 4 and before.get("discriminator_start", step) < step:
        changes["discriminator_start"] = before["discriminator_start"]
    return replace(new, changes)
