"""Draws image tokens from the transformer: one loop inside the graph, over a key/value cache."""

from collections.abc import Sequence
from functools import partial, update_wrapper
from typing import NamedTuple

from mesh_dalle.config.sampling import CONTROLS, NOT_GIVEN
from mesh_dalle.models import infill
from mesh_dalle.models.ops import cache, dimensions, kernels, noise, output
from mesh_dalle.models.ops.dimensions import length
from mesh_dalle.models.ops.kernels import Batch
from mesh_dalle.models.transformer import Transformer
from mesh_dalle.runtime.compat import mtf, tf

# In nats for a token. Garbage is far less likely than this can make up for, however unlikely it is with no caption.
MOST_EVIDENCE = 1.0


class Samples(NamedTuple):
    tokens: mtf.Tensor  # [batch, cells]
    score: mtf.Tensor  # [batch]: log p(image | caption), plus what the caption adds to each token's, up to a limit
    logits: mtf.Tensor | None  # [batch, cells, codes], of a token's last part, after guidance, if they were asked for


def truncate(logits: tf.Tensor, temperature: tf.Tensor, top_k: tf.Tensor, top_p: tf.Tensor) -> tf.Tensor:
    """Masks all but the `top_k` likeliest codes (0: all), then all but the fewest of those that hold `top_p`."""
    is_wanted = tf.reduce_any((top_k > 0) | (top_p < 1))  # the sort is slow
    return tf.cond(is_wanted, lambda: _truncated(logits, temperature, top_k, top_p), lambda: logits)


def _truncated(logits: tf.Tensor, temperature: tf.Tensor, top_k: tf.Tensor, top_p: tf.Tensor) -> tf.Tensor:
    ordered, codes = tf.sort(logits, direction="DESCENDING"), logits.shape[1]
    most = tf.where_v2(top_k > 0, tf.minimum(top_k, codes), codes)

    def within_top_p() -> tf.Tensor:
        scaled = (ordered - ordered[:, :1]) / tf.maximum(temperature, 1e-6)[:, None]
        before = tf.cumsum(tf.nn.softmax(output.masked(scaled, tf.range(codes) < most[:, None])), 1, exclusive=True)
        enough = tf.reduce_sum(tf.cast(before < top_p[:, None], tf.int32), 1)
        return tf.where_v2(top_p < 1, tf.clip_by_value(enough, 1, most), most)

    kept = tf.cond(tf.reduce_any(top_p < 1), within_top_p, lambda: most)
    return output.masked(logits, logits >= tf.gather(ordered, kept[:, None] - 1, batch_dims=1))


def raise_only_plausible(guided: tf.Tensor, with_caption: tf.Tensor, gain: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
    """Takes back guidance's `gain` from the codes with under `share` of the best probability given the caption.

    Guidance rewards a ratio of two probabilities, and that is largest for garbage, where both are tiny. Contrastive
    decoding (Li and others, 2022) masks those codes, but where many are likely that takes the pictures' variety.
    """
    relative = tf.exp(with_caption - tf.reduce_max(with_caption, 1, keepdims=True))
    return guided - tf.nn.relu(gain) * tf.cast(relative < share[:, None], guided.dtype)


def _choose(logits: tf.Tensor, given: tf.Tensor, keys: tf.Tensor, *controls: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """`logits` is [batch, passes, codes]: with the caption and, if there are two, with the contrasting text."""
    guidance, plausibility, temperature, top_k, top_p = controls
    with_caption, without = logits[:, 0], logits[:, -1]
    guided = without + guidance[:, None] * (with_caption - without)
    gumbel = noise.gumbel(keys, tf.range(guided.shape[1])) * temperature[:, None]
    log_told, log_untold = tf.nn.log_softmax(with_caption), tf.nn.log_softmax(without)
    gain = (guidance[:, None] - 1) * (log_told - log_untold)
    allowed = truncate(raise_only_plausible(guided, with_caption, gain, plausibility), temperature, top_k, top_p)
    drawn = tf.argmax(allowed + gumbel, 1, output_type=tf.int32)
    token = tf.where_v2(tf.equal(given, NOT_GIVEN), drawn, given)
    likely, anyway = (tf.gather(x, token, batch_dims=1) for x in (log_told, log_untold))
    return token, likely + tf.minimum(likely - anyway, MOST_EVIDENCE), guided


def _read_text(model: Transformer, text: mtf.Tensor) -> list[mtf.Tensor]:
    """The cache once the text is in it: each layer's keys, then its values."""
    caches: list[mtf.Tensor] = []

    def attend(layer: int, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
        caches.extend(cache.start(x, model.config.sequence_length) for x in (k, v))
        return model.attend(None, layer, q, k, v)

    model.blocks(model.embed_text(text), model.at(mtf.range(model.mesh, text.shape[1], tf.int32), attend))
    return caches


def _next_state(
    model: Transformer,
    previous: mtf.Tensor,
    step: mtf.Tensor,
    cells: Sequence[mtf.Tensor],
    caches: Sequence[mtf.Tensor],
) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
    """What one step's token is predicted from, and the cache with that step in it. See `embed_image` for `cells`."""
    position, written = step + model.config.text_seq_len, list[mtf.Tensor]()

    def attend(layer: int, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
        keys, values = cache.write(caches[2 * layer], k, position), cache.write(caches[2 * layer + 1], v, position)
        written.extend([keys, values])
        return cache.attend(q, keys, values, position, model.patterns[layer])

    steps = mtf.reshape(step, [length(1)])
    at_its_cell = model.at((cells[0] if cells else steps) + model.config.text_seq_len, attend)
    return model.blocks(model.embed_image(previous, steps, *cells), at_its_cell), written


def sample(model: Transformer, batch: Batch, *, two_passes: bool, keep_logits: bool = False) -> Samples:
    """Fills the cells of `batch["given"]` that are NOT_GIVEN. The second pass reads `batch["contrast"]`."""
    mesh, passes = model.mesh, 2 if two_passes else 1
    examples, cells = batch["given"].shape.dims
    parts = [mtf.Dimension("codes", size) for size in model.config.token_parts]
    # An example's passes are neighbours in the batch, and so share a device.
    rows = dimensions.batch(passes * examples.size)

    def given_first(given: tf.Tensor) -> tf.Tensor:
        return infill.order_of(tf.equal(given, NOT_GIVEN))

    # Inside the loop, a cell is known by its place in this order.
    if order := kernels.apply(given_first, [batch["given"]]) if model.config.infill else None:
        batch = batch | {"given": infill.in_order(batch["given"], order)}

    def interleave(*texts: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.stack(texts, 1), [-1, texts[0].shape[1]])

    def token_at(tokens: mtf.Tensor, cell: mtf.Tensor) -> mtf.Tensor:
        def repeated(tokens: tf.Tensor, cell: tf.Tensor) -> tf.Tensor:
            return tf.tile(tf.gather(tokens, [tf.maximum(cell, 0)], axis=1), [1, passes])

        return mtf.reshape(kernels.apply(repeated, [tokens, cell], [examples, length(passes)]), [rows, length(1)])

    def choose(
        part: int, logits: tf.Tensor, cell: tf.Tensor, tokens: tf.Tensor, *inputs: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        (given, keys, *controls), size, unit = inputs, parts[part].size, parts[0].size ** part
        logits, given = tf.reshape(logits[:, :size], [-1, passes, size]), tf.gather(given, cell, axis=1)
        given = tf.where_v2(tf.equal(given, NOT_GIVEN), given, given // unit % size)
        value, *rest = _choose(logits, given, noise.derive(keys, cell + part * cells.size), *controls)
        so_far = value[:, None] * unit + (tokens if part else 0)
        return tf.where_v2(tf.equal(tf.range(cells.size), cell), so_far, tokens), *rest

    def step(cell: mtf.Tensor, tokens: mtf.Tensor, score: mtf.Tensor, *others: mtf.Tensor) -> list[mtf.Tensor]:
        in_the_grid = [token_at(order, cell), token_at(order, cell - 1)] if order else []
        x, carried = _next_state(model, token_at(tokens, cell - 1), cell, in_the_grid, others)
        for part, codes in enumerate(parts):
            logits = model.high_logits(x, token_at(tokens, cell)) if part else model.image_logits(x)
            whole = mtf.rename_dimension(mtf.cast(logits, tf.float32), logits.shape[1].name, "all_codes")
            tokens, gain, guided = kernels.apply_many(
                update_wrapper(partial(choose, part), choose),
                [whole, cell, tokens, *(batch[name] for name in ("given", "noise", *CONTROLS))],
                ([examples, cells], tf.int32),
                ([examples], tf.float32),
                ([examples, codes], tf.float32),
            )
            score += gain
        if keep_logits:
            carried.append(others[-1] + mtf.einsum([guided, mtf.one_hot(cell, cells)], [examples, cells, codes]))
        return [cell + 1, tokens, score, *carried]

    state = [mtf.constant(mesh, 0, dtype=tf.int32), batch["given"], mtf.zeros(mesh, [examples])]
    texts = [batch["text"], batch["contrast"]][:passes]
    state += _read_text(model, kernels.apply(interleave, texts, [rows, texts[0].shape[1]]))
    state += [mtf.zeros(mesh, [examples, cells, parts[-1]])] if keep_logits else []
    final = mtf.while_loop(lambda cell, *_: mtf.less(cell, cells.size), step, state, parallel_iterations=1)
    return Samples(
        infill.in_raster_order(final[1], order) if order else final[1], final[2], final[-1] if keep_logits else None
    )


def next_word(model: Transformer, text: mtf.Tensor, last: mtf.Tensor) -> mtf.Tensor:
    """[batch, text vocabulary]: the logits of the token that follows position `last` [batch] of a caption."""
    positions = mtf.range(model.mesh, text.shape[1], tf.int32)
    x = model.blocks(model.embed_text(text), model.at(positions, partial(model.attend, None)))
    x = mtf.reshape(mtf.gather(x, last, text.shape[1]), [x.shape[0], length(1), x.shape[2]])
    logits = mtf.cast(model.text_logits(x), tf.float32)
    return mtf.rename_dimension(logits, logits.shape[1].name, "all_words")


def predict(model: Transformer, task: str, batch: Batch) -> Batch:
    if task == "next_word":
        return {"logits": next_word(model, batch["text"], batch["last"])}
    samples = sample(model, batch, two_passes=task == "sample_in_two_passes")
    return {"tokens": samples.tokens, "score": samples.score}
