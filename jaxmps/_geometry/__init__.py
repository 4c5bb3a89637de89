"""How launches are shaped: the Python side of walk.h, partials.h and broadcast.h."""
