#!/bin/sh
# Train an expert, record its episodes into a Minari dataset, and clone its behaviour offline.
# It needs the minari extra. The manual's page is docs/datasets.md.

set -e
slm-lab demo.json ppo_cartpole train --set env.max_frame=4000 --set meta.seed=0 --out data/expert
slm-lab extract@data/expert --frames 2000 --seed 0 --out data/episodes
slm-lab dataset.json bc_cartpole train --var dataset=data/episodes --out data/clone \
    --set env.max_frame=300 --set meta.seed=0 --set meta.eval_frequency=null --set meta.final_eval_episodes=10
