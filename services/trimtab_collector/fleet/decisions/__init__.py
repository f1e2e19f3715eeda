"""How hours are counted and hosts are judged. Times are Unix seconds throughout."""
