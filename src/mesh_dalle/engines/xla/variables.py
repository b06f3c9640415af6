"""A model's variables on the devices. They pass through the host only to be loaded or saved."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from mesh_dalle.engines.xla.hlo import Variable
from mesh_dalle.engines.xla.program import DeviceArrays
from mesh_dalle.errors import UserError
from mesh_dalle.runs import bundle_writer
from mesh_dalle.runs.bundle_reader import Region, index_of
from mesh_dalle.runs.bundle_writer import Slice, role_of
from mesh_dalle.runs.checkpoints import Checkpoint
from mesh_dalle.runtime import host_memory
from mesh_dalle.runtime.processes import ALONE, Processes

_OF_FREE_MEMORY = 0.5  # on a host, that a copy of its share may take


@jax.jit
def _all_finite(arrays: DeviceArrays) -> jax.Array:
    return jax.numpy.stack([jax.numpy.isfinite(x).all() for x in arrays.values()]).all()


def _to_host(shard: jax.Shard) -> np.ndarray:
    """`np.asarray(shard.data)` would leave its copy attached to the array, and so the whole model on the host."""
    return np.array(jax.device_put(shard.data, may_alias=False))


def _region(index: tuple[slice, ...] | None, shape: tuple[int, ...]) -> Region:
    return tuple(part.indices(size)[:2] for part, size in zip(index or (), shape, strict=True))


def _joined(array: jax.Array) -> np.ndarray:
    whole = np.empty(array.shape, array.dtype)
    for shard in (shard for shard in array.addressable_shards if shard.replica_id == 0):
        whole[shard.index] = _to_host(shard)
    return whole


def _check_shape(variable: Variable, stored: tuple[int, ...]) -> None:
    if stored != variable.shape:
        raise UserError(f"The stored {variable.name} is {stored}, but the config makes it {variable.shape}.")


class DeviceVariables:
    """By their names in a checkpoint."""

    def __init__(self, mesh: jax.sharding.Mesh, processes: Processes = ALONE) -> None:
        self.mesh, self.processes = mesh, processes
        self.arrays: DeviceArrays = {}

    def _own_regions(self, variable: Variable) -> dict[jax.Device, Region]:
        places = jax.NamedSharding(self.mesh, jax.P(*variable.axes)).addressable_devices_indices_map(variable.shape)
        return {device: _region(index, variable.shape) for device, index in places.items()}

    def _put(self, variable: Variable, parts: Mapping[Region, np.ndarray]) -> None:
        sharding = jax.NamedSharding(self.mesh, jax.P(*variable.axes))
        shards = [jax.device_put(parts[region], device) for device, region in self._own_regions(variable).items()]
        # Without the wait, the host would read ahead of the copies and hold them all.
        array = jax.make_array_from_single_device_arrays(variable.shape, sharding, shards)
        self.arrays[variable.name] = array.block_until_ready()

    def put(self, variables: Iterable[Variable], values: Iterable[np.ndarray]) -> None:
        for variable, value in zip(variables, values, strict=True):
            _check_shape(variable, value.shape)
            self._put(variable, {region: value[index_of(region)] for region in self._own_regions(variable).values()})

    def restore(self, variables: Sequence[Variable], checkpoint: Checkpoint) -> None:
        """Those that are not on the devices yet. Each host reads only the stored slices that its devices need."""
        if missing := sorted((each for each in variables if each.name not in self.arrays), key=lambda each: each.name):
            for each in missing:
                _check_shape(each, checkpoint.shapes.get(each.name, each.shape))
            wanted = {each.name: set(self._own_regions(each).values()) for each in missing}
            for each, parts in zip(missing, checkpoint.read_regions(wanted), strict=True):
                self._put(each, parts)

    def weights(self, variables: Sequence[Variable], checkpoint: Checkpoint) -> DeviceArrays:
        """For a program that only reads them: their moving averages, if the checkpoint is used with those."""
        self.restore([each._replace(name=checkpoint.name_of(each.name)) for each in variables], checkpoint)
        return {each.name: self.arrays[checkpoint.name_of(each.name)] for each in variables}

    def is_finite(self) -> bool:
        return bool(_all_finite(self.arrays))

    def _own_slices(self) -> Iterator[Slice]:
        for number, name in enumerate(sorted(self.arrays, key=lambda name: (role_of(name), name))):
            array = self.arrays[name]
            if array.is_fully_addressable:
                yield Slice.whole(name, _joined(array))
                continue
            # The devices that hold copies of a slice take turns, so that every host has a like share to write.
            copies = self.mesh.size * math.prod(array.sharding.shard_shape(array.shape)) // array.size
            for shard in (shard for shard in array.addressable_shards if shard.replica_id == number % copies):
                yield Slice(name, array.shape, _region(shard.index, array.shape), _to_host(shard))

    def save(self, checkpoint: Checkpoint) -> None:
        bundle_writer.write(checkpoint.prefix, checkpoint.step, self._own_slices(), self.processes)

    def copied(self) -> Callable[[Checkpoint], None] | None:
        share = sum(x.nbytes for x in self.arrays.values()) / self.processes.count
        if self.processes.any(share > _OF_FREE_MEMORY * host_memory.free_bytes()):
            return None
        slices, processes = deque(self._own_slices()), self.processes.aside
        freeing = (slices.popleft() for _ in range(len(slices)))
        return lambda checkpoint: bundle_writer.write(checkpoint.prefix, checkpoint.step, freeing, processes)
