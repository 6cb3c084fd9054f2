"""Where rollouts run: in the workers, in the caller group by group, or in the caller for whichever envs are ready."""
