"""A mesh plan on real devices. This is all that differs between a CPU and a pod."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mesh_dalle.compat import mtf
from mesh_dalle.config.loading import replace
from mesh_dalle.config.mesh import MeshPlan, choose_mesh
from mesh_dalle.config.schema import Config, VaeConfig
from mesh_dalle.errors import UserError
from mesh_dalle.training.cluster import Cluster
from mesh_dalle.training.step import Placement

_HARDWARE_KEYS = ("predict_batch_size", "bf_16", "mesh_shape", "layout")


@dataclass(frozen=True)
class Job:
    config: Config
    plan: MeshPlan
    cluster: Cluster


def job_for_stored(config: Config, cluster: Cluster, changes: Mapping[str, Any] = {}, also: Sequence[str] = ()) -> Job:
    """For using a trained model. The mesh and precision that it was trained with suited other hardware."""
    allowed = [key for key in (*_HARDWARE_KEYS, *also) if key in config.flat()]
    if fixed := sorted(changes.keys() - allowed):
        raise UserError(f"{', '.join(fixed)} cannot be set for a trained model. These can: {', '.join(allowed)}.")
    config = replace(config, {"mesh_shape": None, "layout": None, "bf_16": config.bf_16 and cluster.is_tpu, **changes})
    plan = choose_mesh(config, cluster.size, training=False)
    return Job(replace(config, {"eval_batch_size": plan.whole_batch(config.eval_batch_size)}), plan, cluster)


def feeds_slices(config: Config, plan: MeshPlan) -> bool:
    """Whether a TPU core is sent only its own training images. Tokens are small enough to send all to every core."""
    return isinstance(config, VaeConfig) and plan.ways("batch_dim") == plan.devices


def _ring_order(plan: MeshPlan, assignment: Any) -> list[int] | None:
    """The replica for each place in the mesh, so that devices that sum together are wired neighbours."""
    columns, rows, depth, cores = (int(size) for size in assignment.topology.mesh_shape)
    sizes = [size for size in plan.axes.values() if size > 1]
    # Mesh-TensorFlow's helper is only sound for the flat tori of v2 and v3, with two devices a chip.
    if len(sizes) < 2 or (depth, cores) != (1, 2) or plan.devices & (plan.devices - 1):
        return None
    replicas = {tuple(assignment.coordinates(replica, 0)): replica for replica in range(plan.devices)}
    places = mtf.simd_mesh_impl.auto_logical_to_physical_tpu(sizes, [columns, rows, cores], return_coordinates=True)
    return [replicas[x, y, 0, core] for x, y, core in places]


def place(job: Job, tpu_context: Any = None) -> Placement:
    shape, layout = job.plan.shape, job.plan.layout
    if not job.cluster.is_tpu:
        impl = mtf.placement_mesh_impl.PlacementMeshImpl(shape, layout, job.cluster.device_names(job.plan.devices))
        return Placement(mtf.Mesh(mtf.Graph(), "mesh"), impl)
    assignment = tpu_context.device_assignment
    impl = mtf.simd_mesh_impl.SimdMeshImpl(shape, layout, None, assignment, _ring_order(job.plan, assignment))
    # The copies that checkpoints are written from are spread over the hosts' memory.
    hosts = [tpu_context.tpu_host_placement_function(host) for host in range(tpu_context.num_hosts)]
    return Placement(mtf.Mesh(mtf.Graph(), "mesh", mtf.utils.BalancedVariablePlacer(hosts)), impl)
