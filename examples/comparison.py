"""Compare two algorithms over several seeds, in one report.

A real comparison needs more frames and more seeds. The manual's page is docs/report.md.
"""

import slm_lab

ppo = slm_lab.train("CartPole-v1", "PPO", frames=1000, seed=0, seeds=3)
a2c = slm_lab.train("CartPole-v1", "A2C", frames=1000, seed=0, seeds=3)

report = slm_lab.write_report(ppo, [a2c])
print(f"PPO scored {ppo.score:.0f} and A2C {a2c.score:.0f}. The curves and intervals are in {report}")
