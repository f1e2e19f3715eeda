"""How the commands about experiments show them. Imported late: these load generated code."""
