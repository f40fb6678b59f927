"""The only code that touches Lightning's private API. `private_api` lists it, and `fit_loop` steps into the loop."""
