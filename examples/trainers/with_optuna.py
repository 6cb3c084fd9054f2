"""An Optuna study that tunes a controller's gains. Trials run two at a time, each with envs of its own."""

import numpy as np
import optuna

import envherd


def objective(trial):
    gains = [0, 0, trial.suggest_float("angle", -1, 1), trial.suggest_float("spin", -1, 1)]
    with envherd.make_vec("CartPole-v1", 4, num_workers=1) as envs:  # closed however the trial ends
        observations, _ = envs.reset(seed=0)
        returns, running = np.zeros(4), np.ones(4, bool)
        for step in range(200):
            observations, rewards, terminated, truncated, _ = envs.step((observations @ gains > 0).astype(int))
            returns += rewards * running
            running &= ~(terminated | truncated)
            if step % 50 == 49:
                trial.report(returns.mean(), step)
                if trial.should_prune():
                    raise optuna.TrialPruned
    return returns.mean()


study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(n_startup_trials=2))
study.enqueue_trial({"angle": 0.5, "spin": 0.5})  # a first guess
study.optimize(objective, n_trials=8, n_jobs=2, catch=(envherd.WorkerError,))
print("mean return:", study.best_value)
