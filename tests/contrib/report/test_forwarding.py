import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import graftwork
from graftwork_report import forwarding, trackers


def read_back(run):
    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"images": 0, "audio": 0})
    events.Reload()
    return events


def assert_equals_the_log(run):
    events, expected = read_back(run), {}
    for row in graftwork.RunFolder(run).metrics():
        for name in row.keys() - {"step", "split"}:
            expected.setdefault(f"{row['split']}/{name}", []).append((row["step"], pytest.approx(row[name])))
    assert {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]} == expected
    pictures = [(e.step, e.width, e.height, e.encoded_image_string) for e in events.Images("pictures/mel-0")]
    sounds = [(e.step, e.sample_rate, e.length_frames, e.encoded_audio_string) for e in events.Audio("audio/said-0")]
    folders = {step: run / "media" / f"step-{step:08}" for step in (2, 4, 6)}
    assert pictures == [(step, 40, 10, (folder / "mel-0.png").read_bytes()) for step, folder in folders.items()]
    assert sounds == [(step, 8000, 4000, (folder / "said-0.wav").read_bytes()) for step, folder in folders.items()]


def test_tensorboard_has_each_step_once_after_a_crash_and_a_resume(train, reported, tmp_path, monkeypatch):
    run = tmp_path / "$HOME"
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="a crash"):
        patch.setenv("GRAFTWORK_LOGGERS", "tensorboard")
        patch.setattr(reported, "fail_at", 4)
        train(name=run.name)
    assert [event.step for event in read_back(run).Scalars("train/loss")] == [1, 2, 3]
    assert list(graftwork.RunFolder(run).checkpoints()) == [2]
    graftwork.resume(run)  # without the variable
    assert_equals_the_log(run)


def test_forwarding_is_off_by_default_and_catches_up_when_turned_on(train, monkeypatch):
    run = train("train.steps=4").path
    assert not (run / "tensorboard").exists() and not (run / "loggers").exists()
    (run / "tensorboard").mkdir()
    (mine := run / "tensorboard/hparams.yaml").write_text("my: notes")
    monkeypatch.setenv("GRAFTWORK_LOGGERS", "TensorBoard")
    graftwork.resume(run, settings=["train.steps=6"])
    assert_equals_the_log(run)
    assert mine.read_text() == "my: notes"


@pytest.fixture
def stand_ins(monkeypatch):
    """For Lightning's MLflow and Weights & Biases loggers, whose packages the tests do not install."""
    loggers = MagicMock(spec=["MLFlowLogger", "WandbLogger"])
    loggers.MLFlowLogger.return_value.run_id = "run-17"
    monkeypatch.setattr(trackers, "_lightning_loggers", lambda: loggers)
    monkeypatch.setitem(sys.modules, "mlflow", SimpleNamespace(get_tracking_uri=lambda: "stand-in"))
    return loggers


def test_mlflow_and_wandb_continue_their_runs(train, stand_ins, monkeypatch):
    monkeypatch.setenv("GRAFTWORK_LOGGERS", "mlflow, wandb")
    run = train("train.steps=2")
    graftwork.resume(run.path, settings=["train.steps=4"])
    mlflow, wandb, last = (
        stand_ins.MLFlowLogger.return_value,
        stand_ins.WandbLogger.return_value,
        list(run.metrics())[-1],
    )

    assert [call.kwargs["run_id"] for call in stand_ins.MLFlowLogger.call_args_list] == [None, "run-17"]
    first, second = (call.kwargs["id"] for call in stand_ins.WandbLogger.call_args_list)
    assert first == second is not None
    for logger, name in ((mlflow, "val/hits_at_1"), (wandb, "val/hits@1")):
        assert [call.args[1] for call in logger.log_metrics.call_args_list] == [1, 2, 2, 3, 4, 4]
        assert logger.log_metrics.call_args.args[0][name] == last["hits@1"]
        logger.finalize.assert_called_with("success")
    assert [call.args[0]["train.steps"] for call in mlflow.log_hyperparams.call_args_list] == ["2"]
    said = str(run.path / "media" / "step-00000004" / "said-0.wav")
    mlflow.experiment.log_artifact.assert_any_call("run-17", said, "media/step-00000004")
    wandb.log_audio.assert_called_with("audio/said-0", [said], 4)
    assert wandb.log_image.call_count == wandb.experiment.finish.call_count == 2

    monkeypatch.delenv("GRAFTWORK_LOGGERS")  # a run's own files never send it anywhere
    graftwork.resume(run.path, settings=["train.steps=5"])
    assert stand_ins.MLFlowLogger.call_count == stand_ins.WandbLogger.call_count == 2


def test_trackers_get_no_folders_of_this_machine(train, stand_ins, monkeypatch):
    monkeypatch.setenv("GRAFTWORK_LOGGERS", "mlflow,wandb,tensorboard")
    run = train("train.steps=1", "task.note=/home/ann/notes.txt").path
    assert stand_ins.MLFlowLogger.return_value.log_hyperparams.call_args.args[0]["task.note"] == "…/notes.txt"
    assert stand_ins.WandbLogger.return_value.log_hyperparams.call_args.args[0]["task"]["note"] == "…/notes.txt"
    (events,) = (file.read_bytes() for file in (run / "tensorboard").iterdir())
    assert b"notes.txt" in events and b"/home/ann" not in events


def test_loggers_that_fail_are_missing_or_unknown_stop_nothing(train, stand_ins, monkeypatch, capsys):
    stand_ins.MLFlowLogger.return_value.log_metrics.side_effect = ConnectionError("no server")
    stand_ins.WandbLogger.side_effect = ModuleNotFoundError("no wandb")
    monkeypatch.setenv("GRAFTWORK_LOGGERS", "mlflow,wandb,tensorbored,tensorboard")
    run, messages = train(), capsys.readouterr().err
    assert run.manifest()["status"] == "finished" and (run.path / "report.html").exists()
    for cause in ("no server", 'graftwork install "report[wandb]"', 'Did you mean "tensorboard"'):
        assert messages.count(cause) == 1
    assert_equals_the_log(run.path)


def test_a_logger_that_hangs_stops_nothing(train, stand_ins, monkeypatch, capsys):
    released = threading.Event()
    stand_ins.WandbLogger.return_value.log_metrics.side_effect = lambda *_: released.wait()
    monkeypatch.setenv("GRAFTWORK_LOGGERS", "wandb")
    monkeypatch.setattr(forwarding, "TIMEOUT_SECONDS", 0.1)
    try:
        assert train().manifest()["status"] == "finished"
    finally:
        released.set()
    assert "The logger wandb is dropped" in capsys.readouterr().err
