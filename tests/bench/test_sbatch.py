"""The sbatch directives and submission logic, through the real submitit and a simulated controller."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from runner_cases import write_scene_study
from submitit.core.utils import DelayedSubmission, FailedJobError

from fsodbench.bench.config import cluster
from fsodbench.bench.config.cluster import Cluster
from fsodbench.bench.config.sbatch import parse_minutes
from fsodbench.bench.execution import job_arrays, slurm
from fsodbench.bench.execution.job_arrays import MAX_REQUEUES, ArraySubmitter
from fsodbench.bench.planning.plan import plan_study
from fsodbench.errors import UserError
from fsodbench.store import Store

SINFO = """\
cpu*|(null)|2|UNLIMITED|8000|1:00:00
gpu|gpu:a100:4(S:0-1),lscratch:800|64|UNLIMITED|512000|3-00:00:00
small|(null)|64|UNLIMITED|512000|infinite
small|gpu:1|8|2|16000|infinite
"""
POLICY_ERROR = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"


class Controller:
    """Answers `sbatch`, `squeue` and `sinfo`. `queue` holds each task's directives by job id."""

    def __init__(self):
        self.queue = {}
        self.sinfo = SINFO
        self.submission_count = 0
        self.submit_limit = 10**6
        self.max_array_size = 10**6
        self.reason = "AssocMaxSubmitJobLimit"

    def answer_query(self, *command):
        assert command[0] != "scancel"
        return self.sinfo if command[0] == "sinfo" else "\n".join(self.queue)

    def submit_script(self, path):
        directives = dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", Path(path).read_text(), re.M))
        suffixes = [""]
        if array := re.match(r"0-(\d+)", directives.get("array", "")):
            suffixes = [f"_{index}" for index in range(int(array[1]) + 1)]
        if len(suffixes) > self.max_array_size:
            raise FailedJobError(
                "sbatch: error: Batch job submission failed: Invalid job array specification"
            )
        if len(self.queue) + len(suffixes) > self.submit_limit:
            raise FailedJobError(f"sbatch: error: {self.reason}\nsbatch: error: {POLICY_ERROR}")
        self.submission_count += 1
        self.queue |= {f"{self.submission_count}{suffix}": directives for suffix in suffixes}
        return f"Submitted batch job {self.submission_count}"


@pytest.fixture
def controller(monkeypatch):
    controller = Controller()
    for module in (cluster, job_arrays, slurm):
        monkeypatch.setattr(module, "run_slurm_command", controller.answer_query)
    monkeypatch.setattr("submitit.SlurmExecutor.affinity", classmethod(lambda cls: 2))
    monkeypatch.setattr("submitit.SlurmExecutor._throttle", lambda self: None)
    monkeypatch.setattr("submitit.core.core.Job.__del__", lambda self: None)
    monkeypatch.setattr(
        "submitit.core.utils.CommandFunction.__call__", lambda self: controller.submit_script(self.command[1])
    )
    return controller


@pytest.fixture
def submit_task(controller, tmp_path):
    """Submits one task with the given sbatch options, and returns its directives."""

    def submit_with_options(options, device="cuda", ranks=1):
        resources = Cluster(options).query_resources(device)
        parameters = resources.build_parameters(resources.choose_threads(ranks), ranks, "name")
        ((job_id,),) = ArraySubmitter(tmp_path, print).submit_tasks([print], parameters)
        return controller.queue[job_id]

    return submit_with_options


@pytest.mark.parametrize(
    "option",
    [
        "mem-per-gpu=40G",
        "gres=lscratch:100",
        "gres=gpumem:20g",
        "cpus-per-gpu=6",
        "gpu-bind=closest",
        "gpu-freq=high",
        "gres-flags=enforce-binding",
        "tres-per-task=cpu=4",
        "constraint=gpu80",
    ],
)
def test_non_gpu_option_keeps_default_gpu_request(submit_task, option):
    name, _, value = option.partition("=")
    directives = submit_task({"partition": "gpu", name: value}, ranks=2)
    assert (directives["gpus-per-node"], directives[name]) == ("2", value)
    assert ("mem" in directives) == (name != "mem-per-gpu")
    assert ("cpus-per-task" in directives) == (name != "cpus-per-gpu")


@pytest.mark.parametrize(
    "option",
    [
        "gpus=1",
        "gpus-per-task=a100:1",
        "gpus-per-socket=1",
        "gres=gpu",
        "gres=lscratch:100,gpu:a100:1",
        "gres=shard:2",
        "tres-per-task=gres/gpu=1",
        "tres-per-task=cpu=4,gres/gpu:a100=1",
    ],
)
def test_user_gpu_request_replaces_default_and_selects_cuda(submit_task, option):
    options = dict([option.split("=", 1)])
    assert "gpus-per-node" not in submit_task(options)
    assert Cluster(options).select_runtime("auto", "auto").device == "cuda"


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("30", 30), ("30:01", 31), ("1:30:00", 90), ("2-3", 3060), ("2-3:04", 3064), ("2-03:04:05", 3065)],
)
def test_submitit_gets_the_requested_time_limit(submit_task, tmp_path, text, minutes):
    assert submit_task({"time": text})["time"] == text
    submission = DelayedSubmission.load(tmp_path / "1_submitted.pkl")
    assert (submission._timeout_min, submission._timeout_countdown) == (minutes, MAX_REQUEUES)


def test_time_limit_accepts_unlimited_and_time_min_and_rejects_invalid_formats(submit_task, tmp_path):
    assert [parse_minutes(text) for text in ("0", "UNLIMITED", "infinite")] == [0, 0, 0]
    assert submit_task({"time": "UNLIMITED"})["time"] == "UNLIMITED"
    submit_task({"time": "600", "time-min": "1:00:00"})
    unlimited, lowered = (
        DelayedSubmission.load(tmp_path / f"{job_id}_submitted.pkl")._timeout_min for job_id in (1, 2)
    )
    assert unlimited > 30 * 24 * 60 and lowered == 60
    for text in ("4h", "", "1:2:3:4", "1.5"):
        with pytest.raises(UserError, match="SLURM's formats"):
            Cluster({"time": text})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("cpu", "60", "2", None)),
        ({"partition": "gpu", "mem-bind": "local"}, ("cuda", "240", "4", "32G")),
        ({"partition": "small"}, ("cuda", "240", "2", "14400M")),
        ({"partition": "cpu,gpu"}, ("cuda", "60", "4", "32G")),
    ],
)
def test_defaults_fit_the_given_or_the_default_partition(submit_task, options, expected):
    device = Cluster(options).select_runtime("auto", "auto").device
    directives = submit_task(options, device)
    assert (device, *map(directives.get, ("time", "cpus-per-task", "mem"))) == expected


def test_sbatch_variables_apply_unless_an_option_replaces_them(submit_task, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "gpu")
    monkeypatch.setenv("SBATCH_TIMELIMIT", "20")
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "1G")
    assert Cluster().select_runtime("auto", "auto").device == "cuda"
    assert "mem" not in submit_task({})
    directives = submit_task({"time": "45", "mem": "8G"})
    assert [directives.get(name) for name in ("partition", "time", "mem", "mem-per-cpu")] == [
        "gpu",
        "45",
        "8G",
        None,
    ]


def test_arrays_shrink_to_the_clusters_max_array_size(controller, tmp_path):
    controller.max_array_size = 3
    arrays = list(ArraySubmitter(tmp_path, print).submit_tasks([print] * 11, {}))
    assert sum(map(len, arrays)) == len(controller.queue) == 11


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("QOSMaxWallDurationPerJobLimit", "rejected the job"), ("AssocMaxSubmitJobLimit", "none queued")],
)
def test_permanent_rejection_raises_user_error(controller, tmp_path, reason, expected):
    controller.submit_limit = 0
    controller.reason = reason
    submitter = ArraySubmitter(tmp_path, print)
    with pytest.raises(UserError, match=expected):
        for _ in range(5):
            assert list(submitter.submit_tasks([print] * 2, {})) == []


@pytest.mark.parametrize(
    ("reason", "limit"),
    [
        ("AssocMaxSubmitJobLimit", 1),
        ("QOSMaxSubmitJobPerUserLimit", 3),
        ("AssocGrpSubmitJobsLimit", 2),
        ("QOSGrpSubmitJobsLimit", 4),
        ("MaxSubmitJobsPerAccount", 5),
    ],
)
def test_submitter_respects_submit_limit_and_submits_each_job_once(
    controller, scene_data, tmp_path, monkeypatch, reason, limit
):
    """The queue starts full of other jobs, and its oldest task finishes at every fifth poll."""
    controller.submit_limit = limit
    controller.reason = reason
    controller.queue = {f"other{index}": {} for index in range(limit)}
    mined_method = {"name": "ffa", "label": "mined", "settings": {"finetune.mining": {}}}
    study = write_scene_study(tmp_path, scene_data, methods=["ffa", mined_method, "xqsa"], seeds=[0, 1, 2])
    plan = plan_study(study, cluster=Cluster(), precision="fp32")
    jobs = list(plan.list_jobs())
    messages = []
    run_counts = Counter()
    parents = {job.key: job.parents for job in jobs}
    tracker = SimpleNamespace(
        pending_keys=set(parents), print_message=messages.append, flush_results=lambda: None
    )

    def poll_queue(submitter):
        for poll_index in range(1, 200):
            if poll_index % 5 == 0 and controller.queue:
                del controller.queue[job_id := next(iter(controller.queue))]
                for path in submitter._log_directory.glob(f"{job_id}_submitted.pkl"):
                    task = DelayedSubmission.load(path).function
                    for key in () if task.features_only else task.keys:
                        assert tracker.pending_keys.isdisjoint(parents[key])
                        tracker.pending_keys.discard(key)
                        run_counts[key] += 1
            yield {job_id for job_id in controller.queue if not job_id.startswith("other")}

    monkeypatch.setattr(slurm.Submitter, "_poll_queue", poll_queue)
    monkeypatch.setattr(slurm.Submitter, "_update_job_states", lambda *_: None)
    slurm.Submitter(plan, Store(), tmp_path / "results", 64, None, 1).execute_jobs(jobs, tracker)
    assert run_counts == dict.fromkeys(parents, 1)
    assert sum(reason in message for message in messages) == 1
