"""`fit` on a CUDA device."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@pytest.mark.gpu
def test_a_module_trains_and_continues_on_the_gpu_and_comes_back(tmp_path, request):
    import lightning  # slow, and most processes that collect this file skip the test
    import torchmetrics

    from graftwork_lightning import fit

    class Summing(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.seen = nn.Linear(3, 1), []
            self.mean_error = torchmetrics.MeanSquaredError()
            self.register_buffer("target", torch.ones(1), persistent=False)

        def training_step(self, batch, batch_idx):
            loss = (self.layer(batch[0]) - torch.ones(1, device=self.device)).square().mean()
            self.mean_error.update(batch[0][:1, 0], self.target)
            self.log("mean_error", self.mean_error, on_step=False, on_epoch=True)
            assert self.target.device == self.mean_error.sum_squared_error.device == batch[0].device
            self.seen.append(loss.detach())
            self.log("error", loss, on_epoch=True)
            return loss + torch.stack(self.seen).mean()

        def validation_step(self, batch, batch_idx):
            assert self.on_gpu and batch[0].is_cuda
            return self.layer(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.Adagrad(self.parameters(), 0.1)  # makes its state at once, beside the weights

    def pause(event):
        if event.kind == "stepped" and event.step == 2:
            event.stop()

    loader = DataLoader(TensorDataset(torch.arange(24.0).view(8, 3)), 2)
    fit(on_cpu := Summing(), loader, out=tmp_path / "cpu", settings={"device": "cpu"})
    if type(torch.zeros(1, device="cuda")) is not torch.Tensor:
        # A pretend parameter cannot move back to the CPU in place.
        torch.__future__.set_overwrite_module_params_on_conversion(True)
        request.addfinalizer(lambda: torch.__future__.set_overwrite_module_params_on_conversion(False))
    fit(Summing(), loader, loader, out=tmp_path / "gpu", settings={"device": "cuda"}, callbacks=[pause])
    fit(module := Summing(), loader, loader, out=tmp_path / "gpu", settings={"device": "cuda"})
    assert module.device.type == "cpu"
    torch.testing.assert_close(module.state_dict(), on_cpu.state_dict())
