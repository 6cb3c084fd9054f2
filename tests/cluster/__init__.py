"""Tests of the Ray back end. They run only under isolate.sh: see make/ray.mk."""
