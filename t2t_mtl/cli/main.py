"""The entry point of the `t2t-mtl` command."""

import io
import signal
import sys
from collections.abc import Sequence

import t2t_mtl
from t2t_mtl.cli.command_table import COMMANDS
from t2t_mtl.cli.parser import parse_arguments
from t2t_mtl.cli.preflight import validate_task_and_model_names
from t2t_mtl.environment import get_rank, is_distributed_launch
from t2t_mtl.errors import SignalInterrupt, UserError
from t2t_mtl.text_escaping import escape_control_characters

# By shell convention, the exit status after a signal is this plus the signal's number.
SIGNAL_EXIT_STATUS_OFFSET = 128


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default: `sys.argv[1:]`), and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run_command(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        # The message may quote a user's cell.
        print("error:", "\n".join(map(escape_control_characters, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("Stopped. The same command resumes from the last checkpoint, if there is one.", file=sys.stderr)
        signal_number = interrupt.signal_number if isinstance(interrupt, SignalInterrupt) else signal.SIGINT
        return SIGNAL_EXIT_STATUS_OFFSET + signal_number
    return 0


def _run_command(arguments: Sequence[str]) -> None:
    command_name, config = parse_arguments(arguments)
    command = COMMANDS[command_name]
    validate_task_and_model_names(config)
    result = getattr(t2t_mtl, command_name)(config)
    if command.is_distributed and is_distributed_launch():
        from t2t_mtl.distributed.context import destroy_process_group

        destroy_process_group()
    if get_rank() == 0:
        command.print_result(result, config)
