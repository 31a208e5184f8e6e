"""Reading the detection files of other tools."""
