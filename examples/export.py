"""Export a policy to ONNX, and play an episode with onnxruntime alone.

It needs the onnx extra. The manual's page is docs/policies.md.
"""

import os

import gymnasium

import slm_lab

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

run = slm_lab.train("CartPole-v1", frames=2000, seed=0)
[path] = run.export()

model, env = onnxruntime.InferenceSession(path), gymnasium.make("CartPole-v1")
observation, _ = env.reset(seed=0)
steps, done = 0, False
while not done:
    [actions] = model.run(["action"], {"observation": observation[None]})  # a batch of one raw observation
    observation, _, terminated, truncated, _ = env.step(actions[0])
    steps, done = steps + 1, terminated or truncated
print(f"{path.name} balanced the pole for {steps} steps.")
