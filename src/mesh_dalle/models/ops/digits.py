"""FSQ's codes with nearly the same digits look nearly the same. A quadratic in the digits tells a transformer so.

It is added to each code's own embedding and logit, so that what is learnt of one code carries over to its neighbours.
"""

import numpy as np

from mesh_dalle.config.vocabularies import digit_terms
from mesh_dalle.models.ops import kernels, layers
from mesh_dalle.runtime.compat import mtf, tf


def _terms(ids: tf.Tensor, levels: list[int], dtype: tf.DType) -> tf.Tensor:
    """[ids, terms], each with a mean of 0 over the codes. The vocabulary's padding repeats the first codes."""
    digits = np.array(np.unravel_index(np.arange(np.prod(levels)), levels, order="F")).T
    standard = (digits - digits.mean(0)) / digits.std(0)
    table = np.stack([standard[:, term].prod(1) for term in digit_terms(levels)], 1)
    return tf.gather(tf.constant(table - table.mean(0), dtype), tf.reshape(ids, [-1]) % len(table))


def add_to_embeddings(x: mtf.Tensor, ids: mtf.Tensor, weight: mtf.Tensor, levels: list[int]) -> mtf.Tensor:
    """`weight` is [terms, width]."""

    def embed_digits(x: tf.Tensor, ids: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
        return x + tf.reshape(tf.matmul(_terms(ids, levels, x.dtype), tf.cast(weight, x.dtype)), x.shape)

    return kernels.apply(embed_digits, [x, ids, weight])


def add_to_logits(x: mtf.Tensor, coefficients: mtf.Tensor, levels: list[int]) -> mtf.Tensor:
    """`coefficients` is [batch, length, terms]. A quadratic's softmax is a Gaussian over the digits."""

    def digit_logits(logits: tf.Tensor, coefficients: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        return logits + tf.matmul(layers.matrix(coefficients), _terms(ids, levels, logits.dtype), transpose_b=True)

    return kernels.apply(digit_logits, [x, coefficients, mtf.range(x.mesh, x.shape[1], tf.int32)])
