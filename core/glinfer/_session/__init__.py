"""The public session: its options, its choice of device, and what goes into and comes out of a run."""

from glinfer._session.session import InferenceSession

__all__ = ["InferenceSession"]
