"""Adds up what the steps report, on the host, and turns the totals into figures."""

import math

import numpy as np

from mesh_dalle.compat import tf

Figures = dict[str, float]
# Means over a batch, which become sums here so that a short last batch counts for less.
_BATCH_MEANS = ("loss", "gradient_norm")
_SUMS_OVER_EXAMPLES = (*_BATCH_MEANS, "image_loss", "reconstruction_loss", "kl")


class Totals:
    """A step's sums travel from the devices as one vector, and are added to a variable on the host."""

    def __init__(self, outputs: dict[str, tf.Tensor]) -> None:
        sums = {name: x * outputs["examples"] if name in _BATCH_MEANS else x for name, x in outputs.items()}
        sums["steps"] = tf.constant(1.0)
        self._sizes = {name: x.shape.num_elements() for name, x in sums.items()}
        self.vector = tf.concat([tf.reshape(x, [-1]) for x in sums.values()], 0)

    def add(self, vector: tf.Tensor) -> list[tf.Operation]:
        """The host call."""
        zeros = lambda: tf.zeros(vector.shape, tf.float64)  # noqa: E731
        self.variable = tf.Variable(
            zeros, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES], use_resource=True
        )
        return [self.variable.assign_add(tf.cast(vector, tf.float64), read_value=False)]

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._sizes, np.split(vector, np.cumsum(list(self._sizes.values()))[:-1]), strict=True))


def figures(totals: dict[str, np.ndarray]) -> Figures:
    examples = totals["examples"].item()
    result = {name: totals[name].item() / examples for name in _SUMS_OVER_EXAMPLES if name in totals}
    if "text_nats" in totals:
        result["text_loss"] = totals["text_nats"].item() / max(totals["text_tokens"].item(), 1)
    if "squared_error" in totals:
        result["psnr_db"] = 10 * math.log10(255**2 / max(totals["squared_error"].item() / examples, 1e-5))
    if "code_counts" in totals:
        shares = totals["code_counts"][totals["code_counts"] > 0] / totals["code_counts"].sum()
        result |= {"codes_used": len(shares), "perplexity": math.exp(-np.sum(shares * np.log(shares)))}
    return result


def describe(values: Figures) -> str:
    return "  ".join(f"{name} {value:{',' if isinstance(value, int) else '.4g'}}" for name, value in values.items())
