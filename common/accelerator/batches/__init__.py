"""Which samples a process gets, with which random numbers, and gathering what it computed from them."""
