"""A team's return in level-based foraging, which needs `pip install lbforaging`.

python benchmarks/foraging.py MAPPO [--seed 0]
"""

import argparse
import tempfile

import slm_lab

ENV, EPISODES = "lbforaging:Foraging-8x8-2p-2f-coop-v3", 500
CASES = {"MAPPO": (5_000_000, {}), "QMIX": (1_600_000, {"gamma": 0.95})}  # the budget, and keys of the algorithm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm", choices=CASES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int)
    arguments = parser.parse_args()
    frames, keys = CASES[arguments.algorithm]
    with tempfile.TemporaryDirectory() as out:
        run = slm_lab.train(
            ENV,
            {"name": arguments.algorithm} | keys,
            frames=arguments.frames or frames,
            seed=arguments.seed,
            out=out,
            overrides={"meta.final_eval_episodes": EPISODES},
        )
        print(
            f"The last policy, greedy: {sum(body['eval_return'] for body in run.summary['sessions'][0]['bodies']):.3f}"
        )
        for checkpoint, sample in [("best", False), ("last", True)] if arguments.algorithm == "MAPPO" else []:
            played = run.evaluate(episodes=EPISODES, sample=sample, checkpoint=checkpoint, seed=0)
            team_return = played.total_reward.sum() / EPISODES
            print(f"The {checkpoint} policy, {'sampled' if sample else 'greedy'}: {team_return:.3f}")


if __name__ == "__main__":
    main()
