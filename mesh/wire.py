"""Reading protobuf messages. Protobuf itself is imported on first use."""

from typing import TYPE_CHECKING, TypeVar

from mesh.errors import InputError

if TYPE_CHECKING:
    from google.protobuf.message import Message

M = TypeVar("M", bound="Message")


def as_message(source: M | bytes, message_type: type[M]) -> M:
    """`source` itself, or the message that its bytes encode."""
    from google.protobuf.message import DecodeError

    if isinstance(source, message_type):
        return source
    if not isinstance(source, bytes | bytearray | memoryview):
        raise InputError(f"Expected a {message_type.__name__} message or its bytes, not {type(source).__name__}.")
    try:
        return message_type.FromString(bytes(source))
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"These bytes are not a {message_type.__name__} message, or are cut short.") from error
