"""The rules of the switches: `changes` makes the next state, and `delivery` says who follows it."""
