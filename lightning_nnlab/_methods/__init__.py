"""One folder for each method. They do not import each other."""
