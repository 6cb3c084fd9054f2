"""Vector envs: one engine, under the Gymnasium class here and the adapters for other libraries."""
