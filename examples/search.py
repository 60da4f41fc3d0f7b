"""Search for a learning rate, and read the table of trials.

The budget is far too small for a real search. The manual's page is docs/search.md.
"""

import pandas as pd

import slm_lab

run = slm_lab.train(
    "CartPole-v1",
    frames=1000,
    seed=0,
    search={"agent.net.optim_spec.lr__loguniform": [1e-5, 1e-2]},
    # By default the three best trials run again on fresh seeds, which guards against a lucky winner.
    overrides={"meta.max_trial": 3, "meta.leaders": 0},
)

trials = pd.read_csv(run.out / "trials.csv")  # best first
print(trials[["trial", "value", "agent.net.optim_spec.lr"]])
print("The winner's spec is", run.out / "best_spec.json")
