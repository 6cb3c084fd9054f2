"""An env may be the first to import torch in its worker."""

import pytest


@pytest.mark.slow
def test_packed_envs_that_import_torch_as_they_are_built_keep_their_own_default_dtypes(run):
    pytest.importorskip("torch")
    run("""
        import importlib, gymnasium as gym, envherd

        class Precise(gym.Wrapper):
            def __init__(self, dtype):
                super().__init__(gym.make("CartPole-v1"))
                self.torch = importlib.import_module("torch")
                if dtype:
                    self.torch.set_default_dtype(getattr(self.torch, dtype))

            def dtype(self):
                return str(self.torch.get_default_dtype())

        with envherd.VectorEnv([lambda: Precise("float64"), lambda: Precise(None)], num_workers=1) as envs:
            assert envs.call("dtype") == ("torch.float64", "torch.float32")
    """)
