"""The module of the run beside it, which was paused after step 3 of 8."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Module(lightning.LightningModule):
    def __init__(self, label="line", api_key="an-example-key"):
        super().__init__()
        self.save_hyperparameters(ignore="api_key")
        self.api_key, self.phase = api_key, "early"
        self.layer = torch.nn.Linear(3, 1)
        torch.nn.init.constant_(self.layer.weight, 0.25)
        torch.nn.init.zeros_(self.layer.bias)

    def training_step(self, batch):
        if self.global_step == 1:
            self.phase = "late"
        return (self.layer(batch[0]) - batch[1]).square().mean() * {"early": 1, "late": 2}[self.phase]

    def validation_step(self, batch):
        self.log_dict({"val_loss": (self.layer(batch[0]) - batch[1]).square().mean(), "kl_loss": self.global_step})

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def loaders():
    rows = torch.arange(24.0).view(8, 3) / 32
    loader = DataLoader(TensorDataset(rows, rows.sum(1, keepdim=True)), 4)
    return loader, loader
