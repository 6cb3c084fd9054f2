"""SB3's modules that need no torch, although their package imports it: see `_runtime/serialization/standalone.py`.

SB3's `make_vec_env` puts these into every env factory. With their package they would cost a worker seconds, and
hundreds of megabytes.
"""

MODULES = ("stable_baselines3.common.monitor", "stable_baselines3.common.vec_env.patch_gym")
