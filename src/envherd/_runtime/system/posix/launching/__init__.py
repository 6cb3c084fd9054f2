"""The processes between the caller and its workers: the reaper, and the fork server or a snapshot in its place."""
