"""Arguments, exit codes and printing. Heavy libraries are imported inside the commands."""
