"""Messages that name options, which Python and the command line spell differently."""

from typing import Self


class Message(str):
    """Text for Python users, with its wording for the command line in `command_text`.

    Build one from parts or with `+`. An f-string or `join` keeps only the Python wording.
    """

    command_text: str

    def __new__(cls, *parts: str, command_text: str | None = None) -> Self:
        message = super().__new__(cls, "".join(parts))
        joined = "".join(map(get_command_text, parts))
        message.command_text = joined if command_text is None else command_text
        return message

    def __add__(self, other: str) -> Message:
        return Message(self, other)

    def __radd__(self, other: str) -> Message:
        return Message(other, self)


def format_option(name: str, value: str | float | None = None) -> Message:
    """Return the option `name`, or its setting to `value`, as each interface spells it."""
    flag = f"--{name.replace('_', '-')}"
    if value is None:
        return Message(name, command_text=flag)
    if isinstance(value, str):
        return Message(f'{name}="{value}"', command_text=f"{flag} {value}")
    return Message(f"{name}={value:g}", command_text=f"{flag}={value:g}")


def get_command_text(message: str | BaseException) -> str:
    """Return a message, or that of an exception, in the wording of the command line."""
    text = message.args[0] if isinstance(message, BaseException) and message.args else message
    return text.command_text if isinstance(text, Message) else str(message)
