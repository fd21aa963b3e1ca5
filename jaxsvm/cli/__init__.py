"""The command line. Each command is a module with a `run(args)`, imported only when it is used."""
