"""Plans as protobuf messages and files. Importing this package imports protobuf."""

from strategy.serialization.file import from_proto, load, save, to_proto

__all__ = ["from_proto", "load", "save", "to_proto"]
