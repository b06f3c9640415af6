"""A mesh plan on a cluster's devices."""

from typing import Any

from mesh_dalle.config.mesh import MeshPlan
from mesh_dalle.config.schema import VaeConfig
from mesh_dalle.engines.estimator.cluster import Cluster
from mesh_dalle.engines.interface import Job
from mesh_dalle.models.ops.splitting import Mesh
from mesh_dalle.runtime.compat import mtf
from mesh_dalle.steps.placement import Placement


def feeds_slices(job: Job) -> bool:
    """Whether a TPU core is sent only its own training images. Tokens are small enough to send all to every core."""
    return isinstance(job.config, VaeConfig) and job.plan.ways("batch_dim") == job.plan.devices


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


def place(job: Job, cluster: Cluster, tpu_context: Any = None) -> Placement:
    shape, layout = job.plan.shape, job.plan.layout
    if not cluster.is_tpu:
        impl = mtf.placement_mesh_impl.PlacementMeshImpl(shape, layout, cluster.device_names(job.plan.devices))
        return Placement(Mesh(job.plan), impl)
    assignment = tpu_context.device_assignment
    impl = mtf.simd_mesh_impl.SimdMeshImpl(shape, layout, None, assignment, _ring_order(job.plan, assignment))
    # The copies that checkpoints are written from are spread over the hosts' memory.
    hosts = [tpu_context.tpu_host_placement_function(host) for host in range(tpu_context.num_hosts)]
    return Placement(Mesh(job.plan, mtf.utils.BalancedVariablePlacer(hosts)), impl, stack_variables=True)
