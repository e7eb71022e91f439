"""The kit passes what is right, and catches a deliberately wrong plugin for each of its rules."""

import pytest
import torch
from torch import nn
from toy import Pairs, Toy, ToySettings, offering

import graftwork
from graftwork import Evaluation, Output, Sum
from graftwork.testing import check_adapter, check_device, check_optimizer, check_task
from graftwork.testing.rules import USUAL_CAUSES


@pytest.mark.parametrize("task", [Toy, Pairs])
def test_a_sound_task_passes(task):
    check_task(task, settings={"task.penalty": 0.01, "task.width": 4})


@pytest.mark.parametrize("name", ["adamw", "adam", "radam", "sgd"])
def test_the_built_in_optimizers_pass(name):
    check_optimizer(name, {"momentum": 0.9} if name == "sgd" else None)


@pytest.mark.parametrize("name", ["cpu", "auto", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_built_in_devices_pass(name):
    check_device(name)


class Undescribed(Toy):
    class Settings(ToySettings):
        depth: int = 2


class ReturnsAMean(Toy):
    def loss(self, model, batch, step):
        return super().loss(model, batch, step)["error"].mean()


class Climbs(Toy):
    defaults = Toy.defaults | {"optimizer": "sgd"}

    def loss(self, model, batch, step):
        error = super().loss(model, batch, step)["error"]
        return 2 * error.detach() - error

    def counts(self, batch):
        return {}


class BuildsASpareLayer(Toy):
    def build(self):
        model = super().build()
        model.spare = nn.Linear(2, 2)
        return model


class SumsAMean(Toy):
    def loss(self, model, batch, step):
        return {"error": Sum(super().loss(model, batch, step)["error"].mean())}

    def counts(self, batch):
        return {}


class MiscountsItsLetters(Toy):
    def counts(self, batch):
        return {"letter": len(batch[0])}


class KeepsAPlainList(Toy):
    def build(self):
        model = super().build()
        model.extra = [nn.Linear(1, 1)]
        model.head.register_forward_hook(lambda _, inputs, output: model.extra[0](output))
        return model


class KeepsAStatistic(Toy):
    mean = 0.0

    def fit(self, examples):
        super().fit(examples)
        self.mean = sum(example.values["share"] for example in examples) / 41

    def loss(self, model, batch, step):
        return super().loss(model, (*batch[:2], batch[2] - self.mean), step)


class DrawsInCollate(Toy):
    def collate(self, items, dataset):
        ids, packing, share = super().collate(items, dataset)
        return ids, packing, share + 0.01 * torch.randn(len(share))


class TrainsTheOtherPhase(Toy):
    def phases(self, model):
        return {"head": model.head.parameters(), "body": model.parameters()}


class AttendsAcrossExamples(Toy):
    def build(self):
        model = super().build()
        model.blocks[0].register_forward_pre_hook(lambda _, inputs: (inputs[0], graftwork.Packing([inputs[1].total])))
        return model


class PredictsFromItsBatch(Toy):
    def predict(self, model, rows, options):
        return [Output({"share": 1 / len(rows)}) for _ in rows]


class CountsItsEpochs(Toy):
    steps = 0

    def penalty(self, model):
        self.steps += 1
        return super().penalty(model) * min(self.steps, 3)


class RemembersItsData(Toy):
    def fit(self, examples):
        super().fit(examples)
        self.assets["file"] = next(iter(examples)).place.rpartition(":")[0]

    def predict(self, model, rows, options):
        with open(self.assets["file"]):
            return super().predict(model, rows, options)


class ExportsSomethingElse(Toy):
    def exporters(self):
        class Lossy(graftwork.Exporter):
            def write(self, run, path):
                path.write_text(f"{run.model.head.bias.item():.1f}")

            def verify(self, run, path):
                return abs(float(path.read_text()) - run.model.head.bias.item())

        return {"text": Lossy()}


class Shifted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.shift, self.noise = layer, nn.Parameter(torch.zeros(layer.out_features)), 0.0

    def forward(self, inputs):
        return self.layer(inputs) + self.shift * (1 + self.noise)


class Shift(graftwork.Adapter):
    def attach(self, model, targets):
        model.up = Shifted(model.up)

    def merge(self, model):
        model.up.layer.bias += model.up.shift
        model.up = model.up.layer


class StartsAtRandom(Shift):
    def attach(self, model, targets):
        super().attach(model, targets)
        nn.init.normal_(model.up.shift)


class UnfreezesTheBase(Shift):
    def attach(self, model, targets):
        super().attach(model, targets)
        model.norm.requires_grad_(True)


class KeepsAnUnsavedDraw(Shift):
    def attach(self, model, targets):
        super().attach(model, targets)
        model.up.noise = torch.rand(()).item()


class DropsItsUpdate(Shift):
    def merge(self, model):
        model.up = model.up.layer


class Ascends(graftwork.Optimizer):
    def build(self, groups, model):
        return torch.optim.SGD(groups, maximize=True)


class CountsOutsideItsState(graftwork.Optimizer):
    def build(self, groups, model):
        optimizer, steps = torch.optim.SGD(groups), []

        def slow_down(*_):
            steps.append(1)
            for group in optimizer.param_groups:
                group["lr"] /= len(steps)

        optimizer.register_step_pre_hook(slow_down)
        return optimizer


class ClaimsAGpu(graftwork.Device):
    def unavailable(self):
        return None

    def torch_device(self, index):
        return torch.device("xpu", 7)


class MisspellsAMethod(Toy):
    def evalute(self, model, dataset, context):
        return Evaluation({"one": 1})


class MisspellsAnAttribute(Toy):
    default = {"optimizer.lr": 0.1}


class ConfiguresOptimizers(Toy):
    def configure_optimizers(self):
        return None


class Gathers(Toy):
    def evaluate(self, model, dataset, context):
        return Evaluation({"examples": sum(self.evaluate_(dataset, context))})

    def evaluate_(self, dataset, context):
        """Close to a name of the contract, but used."""
        return context.gather(len(context.share(len(dataset))))


class NeverGathers(Gathers):
    def evaluate_(self, dataset, context):
        return [len(context.share(len(dataset)))]


class GathersInOneProcess(Gathers):
    def evaluate_(self, dataset, context):
        return super().evaluate_(dataset, context) if context.is_main else []


def test_a_task_that_gathers_passes():
    check_task(Gathers, settings={"task.width": 4})


WRONG = [
    (check_task, MisspellsAMethod, "every name is one that graftwork uses"),
    (check_task, MisspellsAnAttribute, "every name is one that graftwork uses"),
    (check_task, ConfiguresOptimizers, "every name is one that graftwork uses"),
    (check_task, NeverGathers, "`evaluate` gives the same on two processes"),
    (check_task, GathersInOneProcess, "`evaluate` gives the same on two processes"),
    (check_task, Undescribed, "settings are described"),
    (check_task, ReturnsAMean, "it trains"),
    (check_task, MiscountsItsLetters, "it trains"),
    (check_task, TrainsTheOtherPhase, "it trains"),
    (check_task, KeepsAPlainList, "every layer belongs to the model"),
    (check_task, KeepsAStatistic, "what `fit` learns is in the assets"),
    (check_task, DrawsInCollate, "`collate` draws nothing"),
    (check_task, Climbs, "the loss falls"),
    (check_task, BuildsASpareLayer, "every trainable weight gets a gradient"),
    (check_task, SumsAMean, "micro-batches do not change the gradient"),
    (check_task, AttendsAcrossExamples, "an example does not depend on its neighbours"),
    (check_task, PredictsFromItsBatch, "an example does not depend on its neighbours"),
    (check_task, CountsItsEpochs, "resume is exact"),
    (check_task, RemembersItsData, "a moved run predicts without its data"),
    (check_task, ExportsSomethingElse, "each export verifies"),
    (check_adapter, StartsAtRandom, "it starts as the identity"),
    (check_adapter, UnfreezesTheBase, "it trains only what it says"),
    (check_adapter, KeepsAnUnsavedDraw, "it saves and loads"),
    (check_adapter, DropsItsUpdate, "it merges to equal outputs"),
    (check_optimizer, Ascends, "it descends"),
    (check_optimizer, CountsOutsideItsState, "resume is exact"),
    (check_device, ClaimsAGpu, "it runs a step"),
]


@pytest.mark.parametrize(("check", "component", "rule"), WRONG, ids=[wrong[1].__name__ for wrong in WRONG])
def test_a_wrong_plugin_is_caught_by_its_rule(check, component, rule):
    with pytest.raises(AssertionError) as failure:
        check(component)
    assert str(failure.value).startswith(f"Broken rule: {rule}.")
    assert USUAL_CAUSES[rule] in str(failure.value)


def test_the_adapter_that_the_wrong_ones_derive_from_passes():
    check_adapter(Shift)


def test_an_entry_point_that_imports_torch_is_caught(install):
    install("heavy", "import torch\n" + offering("task", "heavy", "toy:Toy"))
    with pytest.raises(AssertionError, match="Broken rule: the entry point imports no torch"):
        check_task("heavy")


def test_every_rule_has_its_wrong_plugin():
    assert {rule for *_, rule in WRONG} | {"the entry point imports no torch"} == set(USUAL_CAUSES)
