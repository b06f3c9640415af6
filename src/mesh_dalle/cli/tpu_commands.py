"""What each `mesh-dalle tpu` command does. A dry run returns before the cloud libraries are imported."""

from argparse import Namespace
from dataclasses import fields

from mesh_dalle.cloud import package
from mesh_dalle.cloud.names import Tpu, find_project, find_tpu, find_zone
from mesh_dalle.cloud.order import Order, Wishes
from mesh_dalle.cloud.state import Phase
from mesh_dalle.console import agrees, say
from mesh_dalle.errors import Failure, UserError

_DEFAULT_NAMES = [f"dalle-{number}" for number in range(1, 100)]
_COLUMNS = ("name", "zone", "type", "tier", "state", "age", "runtime")


def _wishes(args: Namespace) -> Wishes:
    return Wishes(**{field.name: getattr(args, field.name) for field in fields(Wishes)})


def create(args: Namespace) -> None:
    first, *others = args.names or (_DEFAULT_NAMES if args.name is None else [args.name])
    tpu = find_tpu(first, args.project, args.zone)
    orders = {each: _wishes(args).order(each) for each in [tpu, *(Tpu(tpu.zone, name) for name in others)]}
    if args.dry_run:
        from mesh_dalle.cloud import rehearsal

        note = [f"# If {tpu.name} is taken, the next name that is not."] if others else []
        print(*note, *rehearsal.creation(orders[tpu], 60 * args.wait, choose_runtime=not args.runtime), sep="\n")
        return

    from mesh_dalle.cloud import billing, provision
    from mesh_dalle.cloud.api import Api

    api = Api.connect(tpu.zone.project)
    tpu = provision.first_unused(api, orders)
    order = provision.fit_to_zone(api, orders[tpu], choose_runtime=not args.runtime)
    with billing.notice_at_exit(api, tpu):
        provision.obtain(api, order, 60 * args.wait)
        print(tpu.name)


def run(args: Namespace) -> None:
    from mesh_dalle.cloud import rehearsal
    from mesh_dalle.cloud.job import Job
    from mesh_dalle.config.loading import load_config

    job = Job.of(load_config(args.model, args.set))
    tpu = find_tpu(args.name, args.project, args.zone)
    if args.accelerator:
        job.check_mesh(args.accelerator)
    if args.dry_run:
        order = _wishes(args).order(tpu)
        order.check_can_train()
        print(*rehearsal.run(order, job, 60 * args.wait, choose_runtime=not args.runtime, keep=args.keep), sep="\n")
        return

    from mesh_dalle.cloud import billing, provision
    from mesh_dalle.cloud.api import Api
    from mesh_dalle.cloud.supervisor import Supervisor, sole_supervisor

    api = Api.connect(tpu.zone.project)
    seen = api.look(tpu)
    with billing.notice_at_exit(api, tpu), sole_supervisor(tpu):
        if seen.phase in (Phase.ABSENT, Phase.DELETED):
            order = provision.fit_to_zone(api, _wishes(args).order(tpu), choose_runtime=not args.runtime)
        elif seen.phase is Phase.STOPPED:
            raise UserError(f"{tpu.name} is stopped. Run: gcloud compute tpus tpu-vm start {tpu.arguments}")
        else:
            order = _wishes(args).order_like(seen)
        if not args.accelerator:
            job.check_mesh(order.accelerator)
        order.check_can_train()
        job.check_storage()
        Supervisor(api, order, job, 60 * args.wait).run(keep=args.keep)


def list_tpus(args: Namespace) -> None:
    from mesh_dalle.cloud import lookup
    from mesh_dalle.cloud.api import Api

    if args.all_zones:
        place = find_project(args.project)
        found = lookup.tpus_everywhere(Api.connect(place))
    else:
        zone = find_zone(args.project, args.zone)
        place, found = f"{zone.name} (--all-zones looks in the others)", lookup.tpus_in(Api.connect(zone.project), zone)
    if not found:
        say(f"No TPUs in {place}.")
        return
    rows = [{column: column.upper() for column in _COLUMNS}, *map(lookup.facts, found)]
    widths = {column: max(len(row[column]) for row in rows) for column in _COLUMNS}
    for row in rows:
        print("  ".join(row[column].ljust(width) for column, width in widths.items()).rstrip())


def status(args: Namespace) -> None:
    from mesh_dalle.cloud import billing, lookup
    from mesh_dalle.cloud.api import Api

    tpu = find_tpu(args.name, args.project, args.zone)
    seen = next((seen for seen in lookup.tpus_in(Api.connect(tpu.zone.project), tpu.zone) if seen.tpu == tpu), None)
    if seen is None:
        raise tpu.not_found()
    print(*(f"{key:17}{value}" for key, value in lookup.facts(seen).items() if value), sep="\n", flush=True)
    billing.tell(tpu, billing.describe(seen))


def delete(args: Namespace) -> None:
    tpu = find_tpu(args.name, args.project, args.zone)
    if args.dry_run:
        from mesh_dalle.cloud import rehearsal

        print(*rehearsal.deletion(tpu), sep="\n")
        return

    from mesh_dalle.cloud import billing, provision
    from mesh_dalle.cloud.api import Api

    api = Api.connect(tpu.zone.project)
    seen = api.look(tpu)
    if seen.phase is Phase.ABSENT:
        raise tpu.not_found()
    with billing.notice_at_exit(api, tpu):
        question = f"Delete {tpu.name} ({Order.like(seen).accelerator}, {seen.state}) and all on its disk?"
        if not args.yes and not agrees(question):
            raise Failure("Nothing was deleted.")
        provision.delete(api, tpu)


def requirements(_: Namespace) -> None:
    print(*package.requirements(), sep="\n")


ACTIONS = {
    "run": run,
    "create": create,
    "list": list_tpus,
    "status": status,
    "delete": delete,
    "requirements": requirements,
}
