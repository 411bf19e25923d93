"""One public callback a file. Import them from `lightning_nnlab`."""
