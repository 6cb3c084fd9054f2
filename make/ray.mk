# Ray probes an outside address and reports usage, so it is started only in namespaces of its own.
ISOLATED := tests/cluster/isolate.sh
BESIDE_RAY = PYTHONPATH=tests $(ISOLATED) $(BIN)/python -m cluster.lab
FRONT_END_TESTS := $(wildcard $(foreach name,vector_* running restarts replay ending sb3 pool evaluator actors async_envs,tests/*/test_$(name).py))
FRONT_END_TESTS += tests/suite/test_playing.py tests/suite/test_failures.py tests/suite/test_out.py
QUICK_RAY_TESTS := \
	tests/end_to_end/test_restarts.py::test_first_ready_stepping_restarts_too \
	tests/end_to_end/test_restarts.py::test_the_seed_after_a_restart_is_reproducible \
	tests/end_to_end/test_running.py::test_a_crash_is_reported_with_its_stack_and_output \
	tests/end_to_end/test_running.py::test_output_warnings_and_logs_reach_the_caller \
	tests/end_to_end/test_replay.py::test_the_global_generators_are_replayed_too \
	tests/actors/test_actors.py::test_iteration_delivers_everything_in_order_and_ends \
	tests/asynchronous/test_async_envs.py::test_a_lost_env_fails_its_holder_alone_and_is_replaced

.PHONY: test-ray test-ray-quick test-cluster

test-ray: $(VENV)/.dev
	$(BESIDE_RAY) sh -c '$(BIN)/pytest tests/cluster/test_backend.py tests/collector/test_collector_on_ray.py && \
		$(BIN)/pytest -p cluster.everywhere $(FRONT_END_TESTS)'

test-ray-quick: $(VENV)/.dev
	$(BESIDE_RAY) sh -c '$(BIN)/pytest tests/cluster/test_backend.py -k "not paused" && \
		$(BIN)/pytest -p cluster.everywhere $(QUICK_RAY_TESTS)'

test-cluster: $(VENV)/.dev
	$(ISOLATED) $(BIN)/pytest tests/cluster/test_own_ray.py tests/cluster/test_lost_nodes.py
