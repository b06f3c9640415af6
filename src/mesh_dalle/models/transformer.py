"""The DALL-E transformer: text then image tokens, in one causal sequence.

position   0    1    ...  T-1  | T      T+1  ...  T+I-1
input      t0   t1   ...  pad  | start  i0   ...  i(I-2)
target     t1   t2   ...       | i0     i1   ...  i(I-1)

The text target after a caption's last token is the padding id, which marks its end. Padding has no target, and
neither has a caption that training has added tokens to, or that a pretrained encoder reads.
With `infill`, each example has its own order of the image's cells.
"""

from functools import partial, reduce

from mesh_dalle.config.networks.layers import Role
from mesh_dalle.config.networks.transformer import Attend, TransformerLayers
from mesh_dalle.config.schema import DalleConfig
from mesh_dalle.models import augmentation, infill
from mesh_dalle.models.ops import attention, kernels, layers, output, rotary
from mesh_dalle.models.ops.kernels import Batch
from mesh_dalle.models.ops.network import Network
from mesh_dalle.models.ops.noise import Noise, dropout
from mesh_dalle.models.pretrained.t5 import TextEncoder
from mesh_dalle.runtime.compat import mtf, tf

TEXT_LOSS_WEIGHT = 1 / 8


class Transformer(TransformerLayers):
    """Its layers are in `config/networks/transformer.py`. This adds what goes in and what is learnt."""

    def __init__(
        self, mesh: mtf.Mesh, config: DalleConfig, *, training: bool, longest_caption: int | None = None
    ) -> None:
        dtype = tf.bfloat16 if config.bf_16 else tf.float32
        read_as, recompute = tf.float32 if training else dtype, training and config.recompute_grad
        kinds = () if config.attention_dropout or config.residual_dropout else config.attention_kinds  # noise has sites
        net = Network(mesh, Role.DALLE, dtype, layers.squared_relu, config.seed, read_as, recompute, kinds=kinds)
        super().__init__(net, config)
        self.mesh, self.training = mesh, training
        self.predicted_text = config.predicted_text_positions(longest_caption)
        self.padding_id = config.text_vocab_size - 1
        shape = config.text_encoder_shape
        self.encoder = TextEncoder(mesh, shape, self.padding_id, dtype) if shape else None
        self.patterns = [
            attention.Pattern(kind, config.text_seq_len, config.grid, config.conv_kernel)
            for kind in config.attention_kinds
        ]

    def __call__(
        self, text: mtf.Tensor, image: mtf.Tensor, random: Noise | None = None, order: mtf.Tensor | None = None
    ) -> tuple[mtf.Tensor, ...]:
        """The text's logits, unless an encoder reads it, and the image's, part by part. Noise turns dropout on.

        `order` is the cell of each of the image's tokens, if they are not in raster order.
        """
        config, read = self.config, image
        if random and config.token_noise:
            share, codes = config.token_noise, config.image_vocab_size
            read = augmentation.replace_tokens(image, random.rows("image_tokens"), largest_share=share, codes=codes)
        steps, cells = mtf.range(self.mesh, image.shape[1], tf.int32), [order, _shift_right(order)] if order else []
        x = mtf.concat([self.embed_text(text), self.embed_image(_shift_right(read), steps, *cells)], "length")
        x = dropout(random, "embedding", x, config.embed_dropout)
        positions = mtf.range(self.mesh, x.shape[1], tf.int32)
        if order:
            words = mtf.broadcast(mtf.range(self.mesh, text.shape[1], tf.int32), text.shape)
            positions = mtf.concat([words, order + config.text_seq_len], "length")
        attend = self.at(positions, partial(self.attend, random))
        x = self.blocks(x, attend, partial(dropout, random, rate=config.residual_dropout))
        x_text, x_image = mtf.split(x, x.shape[1], [text.shape[1].size, image.shape[1].size])
        text_logits = [] if self.encoder else [self.text_logits(self._with_targets(x_text))]
        high_logits = [self.high_logits(x_image, self._parts(image)[0])] if config.factor_tokens else []
        return *text_logits, self.image_logits(x_image), *high_logits

    def _parts(self, tokens: mtf.Tensor) -> list[mtf.Tensor]:
        low = self.config.token_parts[0]
        return [tokens % low, tokens // low] if self.config.factor_tokens else [tokens]

    def at(self, positions: mtf.Tensor, attend: Attend) -> Attend:
        """`attend`, for queries and keys at these positions of the sequence."""
        if self.config.positions != "rotary":
            return attend
        turns = rotary.turns(
            positions, mtf.Dimension(*self.head_size), self.config.text_seq_len, self.config.grid.width
        )
        return lambda layer, q, k, v: attend(layer, rotary.rotate(q, turns), rotary.rotate(k, turns), v)

    def embed_text(self, text: mtf.Tensor) -> mtf.Tensor:
        words, *others = self.text_embeddings(text, self.encoder(text) if self.encoder else None)
        return _words_or_padding(words, text, *others, padding_id=self.padding_id)

    def embed_image(self, previous: mtf.Tensor, steps: mtf.Tensor, *cells: mtf.Tensor) -> mtf.Tensor:
        """The inputs at `steps` [length] of the image, from the token before each [batch, length].

        Out of raster order, `cells` are those that the steps predict, and those of the tokens before them.
        """
        x = _start_or_codes(*self.image_embeddings(previous, cells[0] if cells else steps), steps)
        if not cells:
            return x
        return infill.with_origin(x, self.places(cells[1]), steps, *cells, mtf.range(self.mesh, x.shape[2], tf.int32))

    def attend(self, random: Noise | None, layer: int, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
        """Each is [batch, heads, length, head size]."""
        rate = self.config.attention_dropout
        noise_keys = random.rows(f"weights_{layer}", q.shape.dims[1:3]) if random and rate else None
        return attention.attend(q, k, v, self.patterns[layer], rate, noise_keys)

    def prepare(self, batch: Batch, microbatches: int = 1) -> Batch:
        """What needs the whole batch, done before it is cut into microbatches: each token's share of the mean."""
        config, text, weight, random = self.config, batch["text"], batch["weight"], Noise(batch["noise"])
        predicted, padding_id = weight, self.padding_id
        if self.training and config.caption_noise:
            first_common = 0 if self.encoder else augmentation.BYTE_IDS
            text = augmentation.insert_tokens(
                text,
                random.rows("wording"),
                rate=config.caption_noise,
                first_common=first_common,
                padding_id=padding_id,
            )
            predicted *= mtf.reduce_min(mtf.cast(mtf.equal(text, batch["text"]), tf.float32), reduced_dim=text.shape[1])
        if self.training and config.caption_dropout:
            text = augmentation.blank(text, random.rows("caption"), rate=config.caption_dropout, padding_id=padding_id)
        if self.training and config.infill:
            order = infill.random_order(batch["tokens"], random.rows("order"), rate=config.infill, grid=config.grid)
            text = infill.blank_some(text, order, random.rows("infill_caption"), padding_id=padding_id)
            batch = batch | {"order": order, "tokens": infill.in_order(batch["tokens"], order)}
        counted = mtf.cast(mtf.not_equal(text, padding_id), tf.float32) * predicted
        text_share = counted / mtf.maximum(mtf.reduce_sum(counted), 1.0)
        image_share = mtf.broadcast(weight / mtf.reduce_sum(weight), batch["tokens"].shape) / config.grid.area
        return batch | {"text": text, "counted": counted, "text_share": text_share, "image_share": image_share}

    def loss(self, batch: Batch) -> tuple[mtf.Tensor, Batch]:
        """A prepared (micro)batch's part of the loss, and sums for the log."""
        text, image = batch["text"], batch["tokens"]
        logits = self(text, image, Noise(batch["noise"]) if self.training else None, batch.get("order"))
        parts = zip(logits[0 if self.encoder else 1 :], self._parts(image), strict=True)
        terms = (self._cross_entropy(own, targets, batch["image_share"]) for own, targets in parts)
        image_loss, image_nats = (reduce(mtf.add, each) for each in zip(*terms, strict=True))
        sums = {"image_loss": mtf.reduce_sum(image_nats * batch["weight"]) / image.shape[1].size}
        if self.encoder:
            return image_loss, sums
        following = _shift_left(text, padding_id=self.padding_id)
        following, share, counted = map(self._with_targets, (following, batch["text_share"], batch["counted"]))
        text_loss, text_nats = self._cross_entropy(logits[0], following, share)
        return text_loss * TEXT_LOSS_WEIGHT + image_loss * (1 - TEXT_LOSS_WEIGHT), sums | {
            "text_nats": mtf.reduce_sum(text_nats * counted),
            "text_tokens": mtf.reduce_sum(counted),
        }

    def _with_targets(self, x: mtf.Tensor) -> mtf.Tensor:
        """The text positions that a caption reaches. The others' logits would be the step's largest matmul."""
        unused = x.shape[1].size - self.predicted_text
        return mtf.split(x, x.shape[1], [self.predicted_text, unused])[0] if unused else x

    def _cross_entropy(self, logits: mtf.Tensor, targets: mtf.Tensor, share: mtf.Tensor) -> tuple[mtf.Tensor, ...]:
        """The mean, with the z-loss, and each token's nats without it."""
        nats, log_z = (mtf.reshape(x, targets.shape) for x in output.cross_entropy(logits, output.as_rows(targets)))
        penalised = nats + mtf.square(log_z) * self.config.z_loss if self.config.z_loss else nats
        return mtf.reduce_sum(penalised * share), nats


@kernels.on_slices
def _words_or_padding(
    words: tf.Tensor, ids: tf.Tensor, padding: tf.Tensor, *places: tf.Tensor, padding_id: int
) -> tf.Tensor:
    placed = words + tf.cast(places[0], words.dtype) if places else words
    return tf.where_v2(tf.equal(ids, padding_id)[..., None], tf.cast(padding, words.dtype), placed)


@kernels.on_slices
def _start_or_codes(codes: tf.Tensor, start: tf.Tensor, places: tf.Tensor, steps: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(tf.equal(steps, 0)[:, None], tf.cast(start, codes.dtype), codes) + places


@kernels.on_slices
def _shift_left(text: tf.Tensor, padding_id: int) -> tf.Tensor:
    return tf.pad(text[:, 1:], [[0, 0], [0, 1]], constant_values=padding_id)


@kernels.on_slices
def _shift_right(image: tf.Tensor) -> tf.Tensor:
    return tf.pad(image[:, :-1], [[0, 0], [1, 0]])
