"""Errors that carry the name of their argument, for adapters that know it by another."""


class ArgumentError(Exception):
    """`args` are the argument's name and the rest of the message."""

    def __str__(self) -> str:
        return " ".join(self.args)

    def rename(self, names: dict[str, str]) -> None:
        argument, complaint = self.args
        self.args = names.get(argument, argument), complaint


class ArgumentTypeError(ArgumentError, TypeError):
    pass


class ArgumentValueError(ArgumentError, ValueError):
    pass
