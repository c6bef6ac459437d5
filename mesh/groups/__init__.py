"""How the ranks of a job find each other, and learn that one has failed. Only `network` imports gRPC."""

from mesh.groups.client import GroupClient, Registration
from mesh.groups.manager import GroupError, GroupManager

__all__ = ["GroupClient", "GroupError", "GroupManager", "Registration"]
