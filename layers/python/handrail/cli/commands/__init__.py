"""One module per command group. Each defines `commands`, and `handrail.cli.COMMANDS` lists it."""
