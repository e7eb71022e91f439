"""What schedulers and other machines do to a job, simulated by their variables."""

import signal

import pytest
import torch
from runs import assert_same_run

import graftwork
from graftwork import RunFolder, UserError
from graftwork.builtin.devices import Cpu, Cuda
from graftwork.distributed import launchers

BATCH_SCRIPT = {"SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_NAME": "job", "ENVIRONMENT": "BATCH"}
TWO_SIGNALS = """
import graftwork.host, signal, torch, toy
from lightning_fabric.accelerators import MPSAccelerator

if graftwork.host.is_worker:  # as on Apple silicon, where Fabric has rules of its own
    MPSAccelerator.is_available = staticmethod(lambda: True)

class Signalled(toy.Toy):
    def loss(self, model, batch, step):
        if step.number == 2:
            signal.raise_signal([signal.SIGINT, signal.SIGTERM][torch.distributed.get_rank()])
        return super().loss(model, batch, step)
"""


class Numbered(Cpu):
    def torch_device(self, index):
        return torch.device("cpu", (self.settings.ids or [0])[index])


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("sign", [{"SLURM_GPUS_PER_TASK": "1"}, {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}])
def test_a_task_that_srun_shows_one_gpu_uses_that_one(sign, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    task = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "7", "SLURM_LOCALID": "3", "SLURM_NNODES": "2"}
    set_variables(monkeypatch, BATCH_SCRIPT | task)
    process, device = launchers.outside_launcher(), Cuda(Cuda.Settings())
    assert (process.rank, process.size, process.local_rank, process.nodes) == (7, 8, 3, 2)
    with pytest.raises(UserError, match="4 processes need as many GPUs"):
        device.torch_device(process.local_rank)
    set_variables(monkeypatch, sign)
    assert device.torch_device(process.local_rank) == torch.device("cuda", 0)


def test_processes_that_we_start_do_not_share_the_one_gpu_of_a_task(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    set_variables(monkeypatch, BATCH_SCRIPT | {"SLURM_NTASKS": "1", "SLURM_GPUS_PER_TASK": "1"})
    with pytest.raises(UserError, match="2 processes need as many GPUs"):
        Cuda(Cuda.Settings()).torch_device(1)


def test_ids_give_each_process_its_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert [Cuda(Cuda.Settings(ids=[3, 1])).torch_device(index).index for index in range(2)] == [3, 1]
    for ids in ([4], [1, 1]):
        with pytest.raises(UserError, match="different GPUs, from 0 to 3"):
            Cuda(Cuda.Settings(ids=ids)).torch_device(0)


def test_the_returned_run_is_on_the_device_that_trained(train):
    run = train("run", f"device={graftwork.register(Numbered)}", "device.ids=[3]", "train.steps=1")
    assert run.device.index == graftwork.resume(run.path).device.index == 3


def test_one_process_in_a_batch_script_trains_alone_and_starts_no_mpi(train, monkeypatch):
    plain = train("plain", "train.steps=2")
    set_variables(monkeypatch, BATCH_SCRIPT)
    monkeypatch.setattr("lightning_fabric.plugins.environments.MPIEnvironment.detect", pytest.fail)
    assert_same_run(train("batch", "train.steps=2"), plain)


def test_different_signals_in_different_processes_end_the_job_with_one_of_them(train, tmp_path):
    (tmp_path / "two_signals.py").write_text(TWO_SIGNALS)
    with pytest.raises(graftwork.Interrupted) as stop:
        train("run", "train.processes=2", "train.steps=5", task=graftwork.register(tmp_path / "two_signals.py"))
    assert stop.value.signal == signal.SIGTERM
    assert (
        RunFolder(tmp_path / "run").manifest()["status"] == "paused" and 2 in RunFolder(tmp_path / "run").checkpoints()
    )
