"""Which tests each of CI's passes runs. conftest.py applies this."""

import pytest

# What can break on TensorFlow 2.15 alone, with its older NumPy, OpenCV, pyarrow, protobuf and google-cloud-tpu.
EVERY_CASE = (
    "test_formats.py",
    "engines/test_estimator_tpu.py",
    "runs/test_checkpoints.py",
    "datasets/test_images.py",
    "datasets/test_order.py",
    "datasets/test_records.py",
    "training/test_interruptions.py::test_a_run_that_is_killed",
)
ONE_CASE = (
    "models/",
    "steps/",
    "engines/test_precision.py",
    "engines/test_choice.py::test_a_missing_gpu",
    "engines/test_choice.py::test_the_libraries_logs",
    "datasets/test_tables.py",
    "cloud/test_create_and_delete.py",
    "cloud/test_look_ups.py",
    "cloud/test_run.py::test_a_run_installs_trains_and_deletes",
    "buckets/test_commands.py::test_everything_runs",
    "buckets/test_commands.py::test_the_bytes_uploaded",
    "buckets/test_faults.py::test_a_failed_request_ends",
    "buckets/test_faults.py::test_an_error_is_never",
    "inference/test_sampling.py::test_guided_pictures",
    "serving/test_api.py::test_an_edit_redraws",
    "serving/test_guard.py::test_a_key_guards",
    "training/test_damage.py::test_a_flipped_bit",
    "training/test_interruptions.py::test_a_full_disk",
    "training/test_interruptions.py::test_divergence",
    "training/test_interruptions.py::test_when_the_workers_restart",
    "training/test_safeguards.py::test_init_from_starts",
    "training/test_training.py::test_a_run_logs",
    "training/test_training.py::test_a_glob_of_image_files",
    "training/test_training.py::test_tfrecords_with_no_manifest",
)


def that_depend_on_the_stack(items):
    kept = {}
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name.startswith(EVERY_CASE):
            kept[name] = item
        elif name.startswith(ONE_CASE):
            kept[name.partition("[")[0]] = item  # the last case stays
    return list(kept.values())


def mark_further_cases_slow(items):
    for item in items:
        if (marker := item.get_closest_marker("slow_unless")) and item.callspec.id not in marker.args:
            item.add_marker(pytest.mark.slow)
