"""Workers on a Ray cluster: one Ray actor a node, each running a `LocalBackend`."""
