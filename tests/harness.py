"""Tiny configs, and ways to run mesh graphs and training steps without an estimator."""

import numpy as np

from mesh_dalle.config.loading import parse_config
from mesh_dalle.config.mesh import choose_mesh
from mesh_dalle.config.sampling import NOT_GIVEN
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.engines.choice import open_engine
from mesh_dalle.engines.estimator.cluster import Cluster
from mesh_dalle.engines.estimator.mesh import place
from mesh_dalle.engines.interface import Job
from mesh_dalle.runtime.compat import cpu_session, mtf, tf
from mesh_dalle.steps import graphs as steps
from mesh_dalle.steps.placement import import_batch, lower

_DROPOUT = {"embed_dropout": 0.1, "attention_dropout": 0.1, "residual_dropout": 0.1, "caption_dropout": 0.3}
NOISY = _DROPOUT | {"token_noise": 0.5}
ROTARY_AND_FACTORED = {"positions": "rotary", "factor_tokens": True, "image_vocab_size": 210}
SHARP = {"perceptual_weight": 0.01, "discriminator_weight": 0.1, "discriminator_start": 2, "discriminator_channels": 4}
_ENCODER = {"width": 12, "layers": 1, "heads": 3, "head_size": 2, "hidden": 8, "gated": True, "vocabulary": 400}
WITH_ENCODER = {
    "text_encoder": "unused",
    "caption_noise": 0.5,
    "text_encoder_shape": _ENCODER | {"buckets": 8, "farthest": 128},
}
_COMMON = {"model_path": "unused", "train_steps": 10, "train_batch_size": 4}


def vae_config(**keys):
    sizes = {"dataset": {"train_path": "unused", "image_size": 8}, "num_tokens": 12, "convblocks": [[2, 8]]}
    return parse_config(_COMMON | sizes | {"stack_factor": 2} | keys, "a test")


def dalle_config(**keys):
    sizes = {"n_embd": 16, "n_layers": 2, "n_heads": 2, "text_seq_len": 5, "image_grid": 4, "conv_kernel": 3}
    # 150 ids take 256 rows, so each half of a split vocabulary holds some.
    data = {"dataset": {"train_path": "unused"}, "vae_model": "unused", "text_vocab_size": 150, "image_vocab_size": 100}
    return parse_config(_COMMON | sizes | data | {"caption_dropout": 0} | keys, "a test")


def job_of(config):
    return Job(config, choose_mesh(config, None))


def random_batch(config, seed=0):
    rng, size = np.random.default_rng(seed), config.train_batch_size
    if isinstance(config, VaeConfig):
        return {"image": rng.integers(0, 256, [size, *config.dataset.size, config.n_channels], np.uint8)}
    text = rng.integers(0, config.text_vocab_size - 1, [size, config.text_seq_len], np.int32)
    text[np.arange(config.text_seq_len) >= rng.integers(1, config.text_seq_len + 1, [size, 1])] = (
        config.text_vocab_size - 1
    )
    return {"text": text, "tokens": rng.integers(0, config.image_vocab_size, [size, config.grid.area], np.int32)}


def sampling_inputs(config, **controls):
    size, batch = config.train_batch_size, random_batch(config)
    given = np.where(np.arange(config.grid.area) < 6, batch["tokens"], NOT_GIVEN).astype(np.int32)
    controls = {"guidance": 2.5, "plausibility": 0.0, "temperature": 1.0, "top_k": 0, "top_p": 1.0} | controls
    arrays = {name: np.full(size, x, np.int32 if name == "top_k" else np.float32) for name, x in controls.items()}
    blank = np.full_like(batch["text"], config.text_vocab_size - 1)
    return {
        "text": batch["text"],
        "contrast": blank,
        "given": given,
        "noise": np.arange(size, dtype=np.int32),
        **arrays,
    }


class Program:
    """`build(placement, placeholders)` returns a `Lowered`; calling this runs it."""

    def __init__(self, config, examples, build):
        job = job_of(config)
        with tf.Graph().as_default() as self.graph:
            self._inputs = {name: tf.placeholder(np.asarray(x).dtype, np.shape(x)) for name, x in examples.items()}
            lowering, self._outputs, self._updates = build(place(job, Cluster()), dict(self._inputs))
            self._variables = {variable.op.name: variable for variable in tf.global_variables()}
            self._scatter, self._gather = lowering.copy_masters_to_slices(), lowering.copy_slices_to_masters()
            self._session = tf.Session(config=Cluster().session_config(job.plan.devices))
            self._session.run(tf.global_variables_initializer())
        self._session.run(self._scatter)

    def __call__(self, inputs):
        return self._session.run([self._outputs, self._updates], {self._inputs[k]: x for k, x in inputs.items()})[0]

    def variables(self):
        self._session.run(self._gather)
        return self._session.run(self._variables)

    def load(self, values):
        assignments = {self._variables[name].initializer: value for name, value in values.items()}
        self._session.run(list(assignments), {assign.inputs[1]: value for assign, value in assignments.items()})
        self._session.run(self._scatter)

    def shake(self):
        """Moves gains, biases and small first weights to where a mistake in using them would show."""
        rng = np.random.default_rng(1)
        self.load({name: x + rng.normal(0, 0.15, x.shape) for name, x in sorted(self.variables().items())})
        return {name: x.astype(np.float64) for name, x in self.variables().items()}


def _builder(config, function):
    def build(placement, features):
        batch = import_batch(placement, features, config.train_batch_size)
        return lower(placement, function(placement.mesh, batch), [])

    return build


def mesh_program(config, examples, function):
    """`function(mesh, batch)` returns named mesh tensors."""
    return Program(config, examples, _builder(config, function))


def run_on(engine, config, inputs, function, weights):
    """A mesh program's results for these weights, on either engine."""
    if engine == "estimator":
        program = mesh_program(config, inputs, function)
        program.load({name: weights[name] for name in program.variables()})
        return program(inputs)
    from mesh_dalle.engines.xla import program, variables

    plan = job_of(config).plan
    mesh = open_engine("xla").mesh(plan)
    compiled, state = program.Program(mesh, plan, _builder(config, function), inputs), variables.DeviceVariables(mesh)
    state.put(compiled.variables, (np.float32(weights[each.name]) for each in compiled.variables))
    return {name: np.asarray(x) for name, x in compiled(inputs, state.arrays)[0].items()}


def with_gradients(mesh, loss):
    variables = mesh.graph.trainable_variables
    gradients = mtf.gradients([loss], [variable.value for variable in variables])
    return {"loss": loss} | {variable.name: gradient for variable, gradient in zip(variables, gradients, strict=True)}


def trainer(config):
    def build(placement, features):
        step = features.pop("step")
        return steps.training_step(config, placement, job_of(config).plan.microbatches(config), features, step)

    return Program(config, random_batch(config) | {"step": np.int32(0)}, build)


def train(config, count):
    """The losses of the first steps on random batches, and the variables after them."""
    program = trainer(config)
    losses = [program(random_batch(config, step) | {"step": step})["loss"] for step in range(count)]
    return losses, program.variables()


def assert_same_variables(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name)


def evaluate_tf(build):
    with tf.Graph().as_default(), cpu_session() as session:
        return session.run(build())
