"""`python -m launch` lists the commands."""

from launch import _command

print(_command.list_commands())
