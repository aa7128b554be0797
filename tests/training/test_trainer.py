import pytest
from training.synthetic import create_loader, create_trainer

from rayprh.training.trainer import DivergenceError

MUON_SETTINGS = {"optimizer": "muon", "schedule": "linear", "schedule_epochs": 5, "max_gradient_norm": 1.0}


def test_copy_baseline_equals_action_variance():
    metrics = create_trainer().validate(create_loader(), 0)
    assert metrics["val_loss"] == metrics["copy_loss"]
    assert metrics["copy_visual"] == pytest.approx(1 / 9, rel=0.15)


@pytest.mark.parametrize("settings", [{}, MUON_SETTINGS, {"architecture": "adaln"}, {"rollout_steps": 3}])
def test_training_outperforms_copy_baseline(settings):
    trainer = create_trainer(**settings)
    for epoch in range(1, 6):
        trainer.train_epoch(create_loader(window_steps=trainer.spec.rollout_steps), epoch)
    metrics = trainer.validate(create_loader(), 5)
    assert metrics["val_loss"] < 0.3 * metrics["copy_loss"]


def test_schedule_position_spans_epochs(monkeypatch):
    trainer, learning_rates = create_trainer(schedule="linear", schedule_epochs=2), []
    monkeypatch.setattr(trainer.optimizer, "set_learning_rate", learning_rates.append)
    trainer.train_epoch(create_loader(episode_count=3), 2)
    assert learning_rates == [0.005, 0.0025]


def test_non_finite_loss_raises():
    with pytest.raises(DivergenceError, match="in epoch 1"):
        create_trainer(learning_rate=1e30).train_epoch(create_loader(), 1)
