"""Draws image tokens from the transformer: one loop inside the graph, over a key/value cache."""

from typing import NamedTuple

from mesh_dalle.compat import mtf, tf
from mesh_dalle.models import attention, cache, dimensions, local, noise, output
from mesh_dalle.models.transformer import Batch, Transformer, length

NOT_GIVEN = -1
# What a batch holds for each sample besides `text`, `given` and `noise`: inputs, so that one graph serves them all.
CONTROLS = ("guidance", "temperature", "top_k", "top_p")


class Samples(NamedTuple):
    tokens: mtf.Tensor  # [batch, cells]
    score: mtf.Tensor  # [batch]: log p(image | caption) - log p(image | no caption); 0 without the second pass
    logits: mtf.Tensor | None  # [batch, cells, codes], after guidance, if they were asked for


def truncate(logits: tf.Tensor, temperature: tf.Tensor, top_k: tf.Tensor, top_p: tf.Tensor) -> tf.Tensor:
    """Masks all but the `top_k` likeliest codes (0: all), then all but the fewest of those that hold `top_p`."""
    ordered = tf.sort(logits, direction="DESCENDING")
    allowed = tf.equal(top_k, 0)[:, None] | (tf.range(logits.shape[1]) < top_k[:, None])
    scaled = (ordered - ordered[:, :1]) / tf.maximum(temperature, 1e-6)[:, None]
    before = tf.cumsum(tf.nn.softmax(tf.where_v2(allowed, scaled, output.MASKED)), 1, exclusive=True)
    allowed &= (before < top_p[:, None]) | (top_p >= 1)[:, None]
    least = tf.reduce_min(tf.where_v2(allowed, ordered, ordered[:, :1]), 1, keepdims=True)
    return tf.where_v2(logits >= least, logits, output.MASKED)


def _choose(logits: tf.Tensor, given: tf.Tensor, keys: tf.Tensor, *controls: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """`logits` is [batch, passes, codes]: with the caption, and without it if there are two."""
    guidance, temperature, top_k, top_p = controls
    with_caption, without = logits[:, 0], logits[:, -1]
    guided = without + guidance[:, None] * (with_caption - without)
    gumbel = noise.gumbel(keys, tf.range(guided.shape[1])) * temperature[:, None]
    drawn = tf.argmax(truncate(guided, temperature, top_k, top_p) + gumbel, 1, output_type=tf.int32)
    token = tf.where_v2(tf.equal(given, NOT_GIVEN), drawn, given)
    evidence = tf.gather(tf.nn.log_softmax(with_caption) - tf.nn.log_softmax(without), token, batch_dims=1)
    return token, evidence, guided


def _read_text(model: Transformer, text: mtf.Tensor) -> list[mtf.Tensor]:
    """The cache once the text is in it: each layer's keys, then its values."""
    stored: list[mtf.Tensor] = []

    def attend(layer: int, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
        stored.extend(cache.start(x, model.config.sequence_length) for x in (k, v))
        return attention.attend(q, k, v, model.patterns[layer])

    model.blocks(model.embed_text(text), attend)
    return stored


def _next_logits(model: Transformer, previous: mtf.Tensor, cell: mtf.Tensor, stored: list[mtf.Tensor]) -> mtf.Tensor:
    """Advances the cache by one position. The logits come back whole on every device."""
    position = cell + model.config.text_seq_len

    def attend(layer: int, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
        k = stored[2 * layer] = cache.write(stored[2 * layer], k, position)
        v = stored[2 * layer + 1] = cache.write(stored[2 * layer + 1], v, position)
        return cache.attend(q, k, v, position, model.patterns[layer])

    x = model.embed_image(previous, mtf.reshape(cell, [length(1)]))
    logits = model.logits("image", model.blocks(x, attend))
    return mtf.rename_dimension(mtf.cast(logits, tf.float32), logits.shape[1].name, "all_codes")


def sample(model: Transformer, batch: Batch, *, two_passes: bool, keep_logits: bool = False) -> Samples:
    """Fills the cells of `batch["given"]` that are NOT_GIVEN. Guidance and scores need the pass without a caption."""
    mesh, passes = model.mesh, 2 if two_passes else 1
    examples, cells = batch["given"].shape.dims
    codes = mtf.Dimension("codes", model.config.image_vocab_size)
    # An example's passes are neighbours in the batch, and so share a device.
    rows = dimensions.batch(passes * examples.size)

    def with_blanks(text: tf.Tensor) -> tf.Tensor:
        both = tf.stack([text, tf.fill(text.shape, model.padding_id)][:passes], 1)
        return tf.reshape(both, [-1, text.shape[1]])

    def previous_token(tokens: tf.Tensor, cell: tf.Tensor) -> tf.Tensor:
        return tf.tile(tf.gather(tokens, [tf.maximum(cell - 1, 0)], axis=1), [1, passes])

    def choose(
        logits: tf.Tensor, cell: tf.Tensor, tokens: tf.Tensor, keys: tf.Tensor, *controls: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        logits = tf.reshape(logits[:, : codes.size], [-1, passes, codes.size])
        token, *rest = _choose(logits, tf.gather(tokens, cell, axis=1), noise.derive(keys, cell), *controls)
        return tf.where_v2(tf.equal(tf.range(cells.size), cell), token[:, None], tokens), *rest

    def step(cell: mtf.Tensor, tokens: mtf.Tensor, score: mtf.Tensor, *others: mtf.Tensor) -> list[mtf.Tensor]:
        stored = list(others)
        previous = local.apply(previous_token, [tokens, cell], [examples, length(passes)])
        logits = _next_logits(model, mtf.reshape(previous, [rows, length(1)]), cell, stored)
        tokens, evidence, guided = local.apply_many(
            choose,
            [logits, cell, tokens, batch["noise"], *(batch[name] for name in CONTROLS)],
            ([examples, cells], tf.int32),
            ([examples], tf.float32),
            ([examples, codes], tf.float32),
        )
        if keep_logits:
            stored[-1] += mtf.einsum([guided, mtf.one_hot(cell, cells)], [examples, cells, codes])
        return [cell + 1, tokens, score + evidence, *stored]

    state = [mtf.constant(mesh, 0, dtype=tf.int32), batch["given"], mtf.zeros(mesh, [examples])]
    state += _read_text(model, local.apply(with_blanks, [batch["text"]], [rows, batch["text"].shape[1]]))
    state += [mtf.zeros(mesh, [examples, cells, codes])] if keep_logits else []
    final = mtf.while_loop(lambda cell, *_: mtf.less(cell, cells.size), step, state, parallel_iterations=1)
    return Samples(final[1], final[2], final[-1] if keep_logits else None)
