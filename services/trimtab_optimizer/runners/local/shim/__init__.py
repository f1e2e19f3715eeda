"""A shim is the parent of one command. It outlives the service, and ends all the command started.

The service runs this package as a program, and `protocol` is all that it imports from it. Start
there. The program imports only a little of the standard library, because Linux counts a shim's
size into the memory peak of its command.
"""
