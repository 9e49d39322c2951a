"""Training under Accelerate's launcher, on one rank and on several."""

import json
import os
import re
import subprocess

import psutil
import pytest
import torch.distributed as dist

import ncd
from ncd.runs.run import Run
from ncd.runtime import launcher
from ncd.runtime.distributed import get_distributed_context
from pipeline import UserError
from pipeline.workers import get_core_count
from tests.commands import ROOT, find_free_port, start_launcher, start_python, wait_for_exit, wait_until
from tests.training_runs import (
    NCD,
    QUICK,
    assert_identical_runs,
    assert_same_up_to_rounding,
    build_train_command,
    get_train_error,
    read_launches,
    train_run,
)

ENDLESS = {**QUICK, "steps": 10**6, "checkpoint_every": 10**6}
SMALL = {"image_size": 32, "batch_size": 8, "steps": 3, "log_every": 1, "lr": 1e-4, "precision": "fp32"}
GLOBAL_BATCH_CASES = {
    "regions": {**SMALL, "recipe": "predictive", "image_size": 80},
    "convolutions": {**SMALL, "recipe": "predictive", "encoder": "convolutions"},
    "irregular": {**SMALL, "recipe": "supervised", "model": "tests/networks.py:IrregularNetwork", "augment": ["flip"]},
    "batchnorm": {**SMALL, "recipe": "supervised", "model": "tests/networks.py:DeterministicNetwork"},
}
# Trains each of those, and one more run that is stopped by a signal and resumed. Then evaluates one.
TRAIN_AND_EVALUATE = """
import copy, json, os, random, signal, sys, numpy as np, torch, ncd
from ncd.models.conv_predictor import WindowEncoder
from ncd.runtime.whole_batch import synchronize_batch_norm
from ncd.training.metrics import MetricsLogger
pack, directory, cases, rank = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), int(os.environ["RANK"])
for name, options in cases.items():
    ncd.fit(pack, f"{directory}/{name}", **options)
log_training = MetricsLogger.log_training
MetricsLogger.log_training = lambda self: (log_training(self), rank == 0 and signal.raise_signal(signal.SIGTERM))[0]
try:
    ncd.fit(pack, f"{directory}/resumed", **cases["irregular"])
except SystemExit:
    MetricsLogger.log_training = log_training
    ncd.fit(pack, f"{directory}/resumed", **cases["irregular"])

class RandomNetwork(torch.nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(8, 1, 8, 0.5)
    def forward(self, panels):
        output = super().forward(torch.arange(8.0).expand(len(panels), 8))
        self.training and draws.append((output.tolist(), np.random.rand(), random.random()))
        return output
draws, draws_by_rank = [], [None, None]
ncd.fit(pack, f"{directory}/random", "supervised", model=RandomNetwork, batch_size=8, steps=1, validate_every=0)
torch.distributed.all_gather_object(draws_by_rank, draws[0])
assert all(first != second for first, second in zip(*draws_by_rank))

# Adam amplifies rounding errors, so also compare a BatchNorm network's gradients with those of the global batch.
torch.manual_seed(0)
panels, reference = torch.rand(4, 16, 32, 32, dtype=torch.double), WindowEncoder().double()
replica = copy.deepcopy(reference)
torch.Tensor.float = lambda tensor: tensor
reference(panels).logsumexp(1).sum().backward()
with synchronize_batch_norm():
    replica(panels[2 * rank : 2 * rank + 2]).logsumexp(1).sum().backward()
del torch.Tensor.float
for actual, expected in zip(replica.parameters(), reference.parameters()):
    torch.distributed.all_reduce(actual.grad)
    torch.testing.assert_close(actual.grad, expected.grad)
torch.testing.assert_close(replica.state_dict(), reference.state_dict())

with synchronize_batch_norm():  # the patched function causes no graph break
    torch.compile(replica.float(), fullgraph=True, backend="eager")(panels.float())

result = ncd.evaluate(ncd.load(f"{directory}/irregular", trust_code=True), pack, "all", audit=True)
json.dump([result.correct, *(row.correct for row in result.audit.values())], open(f"{directory}/{rank}", "w"))
"""


def test_batchnorm_and_contrastive_loss_on_two_ranks_match_one_rank(raven_pack, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "script.py").write_text(TRAIN_AND_EVALUATE)
    wait_for_exit(start_launcher(2, tmp_path / "script.py", raven_pack.path, tmp_path, json.dumps(GLOBAL_BATCH_CASES)))
    for name in GLOBAL_BATCH_CASES.keys() - {"irregular"}:  # its dropout masks depend on the number of ranks
        options = GLOBAL_BATCH_CASES[name]
        runs = [ncd.fit(raven_pack, tmp_path / f"{name}{steps}", **options | {"steps": steps}).path for steps in (3, 0)]
        assert read_launches(tmp_path / name)[0].processes == 2
        assert_same_up_to_rounding(tmp_path / name, *runs)
    assert [launch.from_step for launch in read_launches(tmp_path / "resumed")] == [0, 2]
    assert_identical_runs(tmp_path / "resumed", tmp_path / "irregular")
    result = ncd.evaluate(ncd.load(tmp_path / "irregular", trust_code=True), raven_pack, "all", audit=True)
    expected = [result.correct, *(row.correct for row in result.audit.values())]
    assert [json.loads((tmp_path / rank).read_text()) for rank in "01"] == [expected, expected]


def test_run_resumes_from_one_rank_to_two_machines_and_back(raven_pack, ncd_runs, tmp_path):
    train_run(raven_pack, tmp_path, NCD, steps=1)
    port, machines = find_free_port(), []
    for machine_rank, directory in enumerate((tmp_path, tmp_path / "not on the second machine")):
        _, *options = build_train_command(raven_pack, directory, NCD, steps=2, accumulate=2)
        arguments = ["--num_machines", 2, "--machine_rank", machine_rank, "-m", "ncd.train", *options]
        machines.append(start_launcher(2, *arguments, port=port))
    assert ["Resuming from step 1" in wait_for_exit(machine) for machine in machines] == [True, False]
    assert not directory.exists()
    train_run(raven_pack, tmp_path, NCD)
    assert [launch.processes for launch in read_launches(tmp_path)] == [1, 2, 1]
    assert_same_up_to_rounding(tmp_path, *ncd_runs)


def start_endless_run(raven_pack, directory):
    """Return the launcher and its two workers in rank order, once they have logged a step."""
    process = start_launcher(2, "-m", "ncd", *build_train_command(raven_pack, directory, ENDLESS))
    wait_until(lambda: Run(directory).read_metrics(), process)
    return process, sorted(psutil.Process(process.pid).children(), key=lambda worker: worker.environ().get("RANK", ""))


def test_signal_to_one_rank_checkpoints_all_ranks_and_run_directory_is_locked(raven_pack, tmp_path):
    process, workers = start_endless_run(raven_pack, tmp_path)
    try:
        assert "Another job" in get_train_error(raven_pack, tmp_path, QUICK)
    finally:
        workers[-1].terminate()
    output = wait_for_exit(process, expect_success=False, seconds=30)
    (checkpoint,) = Run(tmp_path).list_checkpoints()
    assert output.count(f"Saved step {int(checkpoint.stem[5:])}.") == 1


def test_single_rank_uses_every_core_and_saves_when_launcher_is_terminated(raven_pack, tmp_path):
    arguments = ["-m", "accelerate.commands.launch", "--num_processes", 1, "--mixed_precision", "no", "-m", "ncd"]
    process = start_python(*arguments, *build_train_command(raven_pack, tmp_path, ENDLESS))
    wait_until(lambda: Run(tmp_path).read_metrics(), process)
    process.terminate()
    assert (
        "Saved step" in wait_for_exit(process, expect_success=False, seconds=30)
        and len(Run(tmp_path).list_checkpoints()) == 1
    )
    (record,) = read_launches(tmp_path)
    assert (record.hardware.torch_threads, record.precision) == (get_core_count(), "fp32")


def test_killed_rank_ends_the_job_promptly(raven_pack, tmp_path):
    process, workers = start_endless_run(raven_pack, tmp_path)
    workers[-1].kill()
    assert "SIGKILL" in wait_for_exit(process, expect_success=False, seconds=25)
    assert not (tmp_path / "finished.json").exists()


# All ranks reject the first run. In the second, one rank raises while the other waits, and a clean shutdown would hang.
FAIL_ON_ONE_RANK = """
import os, sys, time, torch, ncd
torch.distributed.destroy_process_group = lambda *_: time.sleep(1000)
try:
    ncd.fit(sys.argv[1], sys.argv[2] + "/uneven", batch_size=6, weights="random")
except SystemExit:
    pass
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 8)
    def forward(self, panels):
        if self.training and os.environ["RANK"] == "1":
            raise ValueError("only here")
        return super().forward(panels.mean((2, 3)))
try:
    ncd.fit(sys.argv[1], sys.argv[2] + "/run", "supervised", model=Net, batch_size=8)
except Exception as error:
    sys.exit(str(error))
"""


def test_shared_error_is_logged_once_and_failing_rank_exits_immediately(raven_pack, tmp_path):
    (tmp_path / "script.py").write_text(FAIL_ON_ONE_RANK)
    output = wait_for_exit(
        start_launcher(2, tmp_path / "script.py", raven_pack.path, tmp_path), expect_success=False, seconds=100
    )
    assert output.count("multiple of 4") == 1 and not (tmp_path / "uneven").exists()
    assert "script.py, line 13 (only here)" in output


def test_nccl_error_is_reported_in_full():
    error = dist.DistBackendError("NCCL error in: NCCLUtils.cpp\nLast error:\nCannot create /dev/shm/nccl-x (size 9)")
    distributed = get_distributed_context()
    with pytest.raises(UserError, match="Cannot create /dev/shm/nccl-x"), distributed.abort_on_rank_failure():
        raise error


@pytest.mark.parametrize(
    ("exported", "command", "expected"),
    [
        (None, None, None),
        ("no", None, "fp32"),
        ("no", "bin/python bin/accelerate launch train.py", None),
        ("no", "bin/python bin/accelerate launch train.py --mixed_precision no", None),
        ("no", "bin/python bin/accelerate launch --mixed_precision no train.py", "fp32"),
        ("no", "bin/accelerate-launch --multi_gpu --mixed-precision=no -m ncd train", "fp32"),
        ("no", "python -m accelerate.commands.launch --config_file {} train.py", "fp32"),
        ("fp16", "bin/accelerate launch --mixed_precision fp16 train.py", "fp16"),
    ],
)
def test_launcher_precision_no_means_fp32_only_if_requested(monkeypatch, tmp_path, exported, command, expected):
    config_path = tmp_path / "config.yaml"
    config_path.write_text("compute_environment: LOCAL_MACHINE\ndistributed_type: 'NO'\nmixed_precision: 'no'")
    monkeypatch.setattr("accelerate.commands.config.default_config_file", str(tmp_path / "absent.yaml"))
    monkeypatch.setattr(psutil.Process, "cmdline", lambda _: (command or "bash").format(config_path).split())
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    if exported:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", exported)
    assert launcher.get_launcher_precision() == expected


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"OMP_NUM_THREADS": "1"}, None),
        ({"OMP_NUM_THREADS": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4"}, 8),
        ({"OMP_NUM_THREADS": "3", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "4"}, None),
        ({"OMP_NUM_THREADS": "1", "ACCELERATE_MIXED_PRECISION": "no", "NCD_THREADS": "1"}, 1),
    ],
)
def test_thread_count_depends_on_environment_variables(monkeypatch, environment, expected):
    monkeypatch.setattr(launcher, "get_core_count", lambda: 32)
    monkeypatch.setattr(os, "environ", environment)
    assert launcher.get_cpu_thread_count() == expected


def test_documented_slurm_script_forwards_cpu_count_and_sets_interface(tmp_path):
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", (ROOT / "docs/processes.md").read_text(), re.DOTALL)
    stubs = {
        "scontrol": "echo node1; echo node2",
        "srun": 'echo "$1"; shift; SLURM_NODEID=1 exec "$@"',
        "ip": "echo 'default via 10.0.0.1 dev eth7 proto dhcp'",
        "accelerate": 'echo "$GLOO_SOCKET_IFNAME" "$@"',
    }
    for name, body in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "32", "SLURM_NNODES": "2"}
    cpus, command = subprocess.check_output(["bash", "-c", script], env=env, text=True).splitlines()
    assert cpus == "--cpus-per-task=32" and command.startswith("eth7 launch --multi_gpu")
    assert "--num_processes 16 --machine_rank 1 --main_process_ip node1 " in command
