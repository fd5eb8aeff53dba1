"""From two data frames to a list of the accounts that most need a second look. The data is generated."""

import numpy as np
import pandas as pd

import bronx_gnn

# 2,000 accounts in three regions, whose payments stay mostly within a region. Half have a known segment.
rng = np.random.default_rng(0)
region = rng.integers(3, size=2000)
accounts = pd.DataFrame(
    {
        "account": [f"AC-{number:05}" for number in range(2000)],
        "balance": rng.normal(1000 + 300 * region, 400).round(2),
        "channel": np.where(rng.random(2000) < 0.2 + 0.3 * region, "web", "branch"),
        "segment": np.where(rng.random(2000) < 0.5, np.array(["retail", "trade", "private"])[region], None),
    }
)
payer, payee = rng.integers(2000, size=(2, 30_000))
paid = (region[payer] == region[payee]) | (rng.random(30_000) < 0.1)
names = accounts["account"].to_numpy()
payments = pd.DataFrame({"from": names[payer[paid]], "to": names[payee[paid]]})

# An account's own columns say little here, so its neighbours' are allowed to come from further away.
settings = {"diffusion.time": 8, "train.epochs": 100}
run = bronx_gnn.fit(bronx_gnn.Tables(payments, accounts, label="segment"), settings=settings)
print(f"test accuracy {run.metrics['test/accuracy']:.2f}, coverage {run.metrics['test/coverage']:.2f}")

unlabelled = run.predict(settings={"eval.coverage": 0.95}).query("label.isna()")
print(unlabelled.nlargest(5, "entropy")[["node_id", "prediction", "confidence", "epistemic", "prediction_set"]])
