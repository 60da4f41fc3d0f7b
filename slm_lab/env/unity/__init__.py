"""Unity ML-Agents environments. Importing this package makes `mlagents_envs` importable, if it is installed."""

from slm_lab.env.unity import compat

if compat.is_installed():
    compat.load()
