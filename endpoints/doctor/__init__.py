"""`tortie doctor`: describes the machine, and rehearses a start without changing anything."""
