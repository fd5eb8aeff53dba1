"""Write the tables of a small shop's payments to the current folder. The data is generated.

A ring of fraudulent accounts shares a few devices and makes large purchases. An account's own columns say little.
Many of its purchases are charged back. `questions.csv` asks of each account, twice, whether it buys in the next week.
"""

import numpy as np
import pandas as pd

ACCOUNTS, MERCHANTS = 3000, 60
START = pd.Timestamp("2026-01-01")


def shop_tables(seed: int = 0) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    is_fraud = rng.random(ACCOUNTS) < 0.08
    opened = np.sort(rng.uniform(0, 170, ACCOUNTS))
    accounts = pd.DataFrame(
        {
            "account": [f"A{number:04}" for number in range(ACCOUNTS)],
            "opened": START + pd.to_timedelta(opened, "D").round("s"),
            "balance": rng.lognormal(6 - 0.3 * is_fraud).round(2),
            "note": [" ".join(rng.choice(["rent", "salary", "gift", "travel", "urgent"], 3)) for _ in is_fraud],
            "fraud": is_fraud,
        }
    )
    merchants = pd.DataFrame(
        {
            "merchant": [f"M{number:02}" for number in range(MERCHANTS)],
            "sector": rng.choice(["food", "games", "travel"], MERCHANTS),
        }
    )

    def soon_after_opening(account: np.ndarray) -> pd.DatetimeIndex:
        return START + pd.to_timedelta(opened[account] + rng.exponential(2, len(account)), "D").round("s")

    everyone = np.arange(ACCOUNTS)
    shares_device = rng.random(ACCOUNTS) < np.where(is_fraud, 0.7, 0.05)
    device = np.where(shares_device, ACCOUNTS + opened // 4, everyone).astype(int)
    logins = pd.DataFrame({"account": accounts["account"], "device": device, "at": soon_after_opening(everyone)})

    buyer = rng.integers(ACCOUNTS, size=4 * ACCOUNTS)
    purchases = pd.DataFrame(
        {
            "account": accounts["account"].to_numpy()[buyer],
            "merchant": rng.choice(merchants["merchant"], len(buyer)),
            "amount": rng.lognormal(3 + 0.8 * is_fraud[buyer]).round(2),
            "at": soon_after_opening(buyer),
        }
    )
    purchases["charged_back"] = rng.random(len(buyer)) < np.where(is_fraud[buyer], 0.6, 0.01)

    questions = pd.concat(
        pd.DataFrame({"account": accounts["account"], "asked": accounts["opened"] + pd.Timedelta(days=days)})
        for days in (1, 4)
    ).reset_index(drop=True)
    pairs = questions.reset_index().merge(purchases, on="account")
    soon = pairs["index"][(pairs["at"] - pairs["asked"]).between(pd.Timedelta(0), pd.Timedelta(days=7))]
    questions["buys_soon"] = questions.index.isin(soon)

    return {
        "accounts": accounts,
        "merchants": merchants,
        "logins": logins,
        "purchases": purchases,
        "questions": questions,
    }


if __name__ == "__main__":
    for name, table in shop_tables().items():
        table.to_csv(f"{name}.csv", index=False)
