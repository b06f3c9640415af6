import io
import json
import os
import signal

import pytest
from cloud.fake_tpu_service import NO_CAPACITY, PARENT, PROJECT, ZONE

CREATE = "create one --accelerator v3-8"
DELETE_COMMAND = f"mesh-dalle tpu delete one --project {PROJECT} --zone {ZONE}"


def test_create_waits_until_ready_and_says_that_it_bills(tpu, service):
    result = tpu(f"{CREATE} --spot --network net --subnetwork sub --service-account me@example.com")
    assert (result.status, result.out) == (0, "one\n")
    assert service.node("one")["state"] == "READY"
    assert "one: CREATING" in result.err
    assert "STILL BILLING" in result.err and DELETE_COMMAND in result.err
    body = {
        "acceleratorType": "v3-8",
        "runtimeVersion": "tpu-vm-tf-2.15.1-se",
        "schedulingConfig": {"spot": True},
        "networkConfig": {"network": "net", "subnetwork": "sub", "enableExternalIps": True},
        "serviceAccount": {"email": "me@example.com"},
    }
    assert service.sent("POST") == [(f"{PARENT}/nodes", {"nodeId": "one"}, body)]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"schedulingConfig": None}),
        ("--preemptible", {"schedulingConfig": {"preemptible": True}}),
        ("--reserved --internal-ips", {"schedulingConfig": {"reserved": True}, "networkConfig": {}}),
        ("--queued", {"spot": None, "queueingPolicy": {"validUntilDuration": "7200s"}}),
        ("--queued --spot --wait 5", {"spot": {}, "queueingPolicy": {"validUntilDuration": "300s"}}),
        ("--queued --reserved", {"reservationName": f"{PARENT}/reservations/-"}),
    ],
)
def test_a_dry_run_prints_the_request_that_is_then_sent(tpu, service, flags, expected):
    _, request, *printed = tpu(f"{CREATE} {flags} --dry-run").out.splitlines()
    assert service.requests == []
    assert tpu(f"{CREATE} {flags}").status == 0
    ((path, query, body),) = service.sent("POST")
    assert request == f"POST {service.url}/v2/{path}?{next(iter(query))}=one"
    assert json.loads("".join(printed)) == body
    assert {key: body.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("accelerator", "lacking", "runtime"),
    [
        ("v3-32", "none", "tpu-vm-tf-2.15.1-pod-se"),
        ("v4-8", "2.15.1", "tpu-vm-tf-2.15.0-se"),
        ("v3-8", "-se", "tpu-vm-tf-2.15.1-pjrt"),
        ("v3-8 --engine xla", "none", "tpu-ubuntu2204-base"),
        ("v5e-8", "none", "v2-alpha-tpuv5-lite"),
        ("v5e-8 --engine estimator", "none", "tpu-vm-tf-2.15.1-pjrt"),
        ("v5litepod-16 --engine estimator", "none", "tpu-vm-tf-2.15.1-pod-pjrt"),
    ],
)
def test_the_runtime_suits_the_type_and_the_zone(tpu, service, accelerator, lacking, runtime):
    service.runtimes = [name for name in service.runtimes if lacking not in name]
    assert tpu(f"create one --accelerator {accelerator}").status == 0
    assert service.node("one")["runtimeVersion"] == runtime


def test_an_unused_name_is_picked(tpu, service):
    service.add_node("dalle-1")
    service.add_node("a", "PREEMPTED")
    assert tpu("create --accelerator v3-8").out == "dalle-2\n"
    assert tpu("create --accelerator v3-8 --names a dalle-2 b c").out == "b\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("create Big_One --accelerator v3-8", "lower-case letters"),
        ("create ../other --accelerator v3-8", "not the name of a TPU"),
        ("create taken --accelerator v3-8", "tpu delete taken"),
        ("create one --accelerator v3-9", "There is no v3-9"),
        ("create one --accelerator v2-8", "has no v2-8. Choose another zone, or one of: v3-8, v3-32"),
        (f"{CREATE} --runtime tpu-vm-tf-1.15", "tpu-vm-tf-2.15.1-se"),
        (f"{CREATE} --queued --preemptible", "Use --spot"),
        (f"{CREATE} --zone europe", "not a zone"),
        (f"{CREATE} --project a/b", "not a project ID"),
        ("delete other --yes", "There is no TPU"),
    ],
)
def test_mistakes_change_nothing(tpu, service, command, message):
    service.add_node("taken")
    result = tpu(command)
    assert result.status == 2 and message in result.err
    assert service.sent("POST") == service.sent("DELETE") == []


@pytest.mark.parametrize(
    ("status", "message", "remedy"),
    [
        (429, "Quota limit 'TPUV3PerProjectPerZoneForTPUAPI' has been exceeded. Limit: 0", "iam-admin/quotas"),
        (403, "Permission 'tpu.nodes.create' denied", "roles/tpu.admin"),
        (403, "Cloud TPU API has not been used in project 1 before or it is disabled.", "services enable tpu."),
        (409, "Resource 'one' already exists", "Choose another"),
        (400, "Cloud TPU received a bad request: invalid subnetwork", "--dry-run"),
    ],
)
def test_a_refusal_gets_its_remedy_and_no_second_try(tpu, service, status, message, remedy):
    service.refusals = [("POST", status, message)]
    result = tpu(CREATE)
    assert result.status == 2 and f'"{message}"' in result.err and remedy in result.err
    assert len(service.sent("POST")) == 1 and "BILLING" not in result.err


def test_a_name_taken_meanwhile_is_not_cleaned_up(tpu, service):
    answer = service.answer

    def someone_else_is_faster(method, *request):
        if method == "POST":
            service.add_node("one")
        return answer(method, *request)

    service.answer = someone_else_is_faster
    assert "name is in use" in tpu(CREATE).err
    assert service.left() == ["nodes/one"]


@pytest.mark.parametrize("queued", ["", "--queued"])
def test_no_capacity_is_retried_with_back_off_at_the_same_price(tpu, service, clock, queued):
    service.creation_errors = [NO_CAPACITY, {"code": 13, "message": "An internal error has occurred"}, NO_CAPACITY]
    assert tpu(f"{CREATE} --spot {queued}").status == 0
    bodies = [body for _, _, body in service.sent("POST")]
    assert len(bodies) == 4 and all("spot" in body.get("schedulingConfig", body) for body in bodies)
    assert [seconds for seconds in clock.sleeps if seconds > 5] == [15, 30, 60]


@pytest.mark.parametrize("queued", ["", "--queued"])
def test_waiting_ends_at_the_deadline_and_leaves_nothing(tpu, service, clock, queued):
    service.creation_errors, service.queue_seconds = [NO_CAPACITY] * 99, 3600
    result = tpu(f"{CREATE} --wait 3 {queued}")
    assert result.status == 1 and "No capacity" in result.err and "longer --wait" in result.err
    assert service.left() == [] and 100 < clock.now < 240


def test_a_quota_error_inside_a_queued_resource_is_not_retried(tpu, service):
    service.creation_errors = [{"code": 8, "message": "Quota limit 'TPUV3' has been exceeded."}]
    result = tpu(f"{CREATE} --queued")
    assert result.status == 2 and "Not enough quota" in result.err
    assert len(service.sent("POST")) == 1 and service.left() == []


def test_a_lost_answer_does_not_create_twice(tpu, service):
    service.answers_to_lose = 1
    assert tpu(CREATE).status == 0
    assert len(service.sent("POST")) == 1 and service.node("one")["state"] == "READY"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("queued", "notice"), [("", "STILL BILLING"), ("--queued", "WILL START BILLING")])
def test_an_interrupted_create_says_what_it_leaves(tpu, clock, stop, queued, notice):
    clock.after(5, lambda: os.kill(os.getpid(), stop))
    result = tpu(f"{CREATE} {queued}")
    assert result.status == 130 and notice in result.err and DELETE_COMMAND in result.err


def test_an_outage_during_create_says_that_it_may_bill(tpu, service, clock):
    clock.after(5, lambda: setattr(service, "down", True))
    result = tpu(f"{CREATE} --wait 1")
    assert result.status == 1 and "MAY STILL BE BILLING" in result.err and DELETE_COMMAND in result.err


@pytest.mark.parametrize("queued", ["", "--queued"])
def test_delete_removes_the_node_and_its_queued_resource(tpu, service, queued):
    tpu(f"{CREATE} {queued}")
    service.requests.clear()
    printed = tpu("delete one --dry-run").out.splitlines()
    assert service.requests == []
    result = tpu("delete one --yes")
    assert result.status == 0 and service.left() == [] and "BILLING" not in result.err
    ((path, query, _),) = service.sent("DELETE")
    assert f"DELETE {service.url}/v2/{path}{'?force=true' if query else ''}" in printed


def test_delete_finds_a_queued_resource_of_another_name_without_a_node(tpu, service):
    for name, node in (("a", "x"), ("b", "y"), ("c", "one")):
        path = f"{PARENT}/queuedResources/{name}"
        service.resources[path] = {
            "name": path,
            "state": {"state": "SUSPENDED"},
            "tpu": {"nodeSpec": [{"nodeId": node}]},
        }
    assert tpu("delete one --yes").status == 0
    assert service.left() == ["queuedResources/a", "queuedResources/b"]


def test_delete_spares_tpus_that_share_the_queued_resource(tpu, service):
    tpu(f"{CREATE} --queued")
    service.resources[f"{PARENT}/queuedResources/one"]["tpu"]["nodeSpec"].append({"nodeId": "two"})
    result = tpu("delete one --yes")
    assert result.status == 2 and "queued-resources delete" in result.err and service.sent("DELETE") == []


def test_delete_waits_out_a_creation(tpu, service, clock):
    node = service.add_node("one", "CREATING")
    clock.after(30, lambda: node.update(state="READY"))
    assert tpu("delete one --yes").status == 0 and service.left() == []


@pytest.mark.parametrize(("terminal", "typed", "status"), [(True, "y\n", 0), (True, "\n", 1), (False, "y\n", 2)])
def test_delete_asks_first(tpu, service, monkeypatch, terminal, typed, status):
    service.add_node("one")
    stdin = io.StringIO(typed)
    stdin.isatty = lambda: terminal
    monkeypatch.setattr("sys.stdin", stdin)
    result = tpu("delete one")
    assert result.status == status
    assert bool(service.left()) == ("STILL BILLING" in result.err) == (status != 0)
